"""Recording what a server sees, and showing it again."""
