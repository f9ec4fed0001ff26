"""Drive a Stepgate server from Python."""
