"""What a server does for its operator while nobody is at a console."""
