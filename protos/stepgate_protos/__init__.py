"""What workers, the server and consoles must agree on."""
