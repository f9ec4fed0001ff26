"""Calls to a server, and what they return. Every front end is built on these."""
