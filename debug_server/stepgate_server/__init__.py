"""The standalone debug server."""
