"""What workers, the server and consoles must compute alike."""
