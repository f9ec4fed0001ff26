"""Reaching a server: addresses, credentials, channels and the size of messages."""
