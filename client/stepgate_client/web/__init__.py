"""The browser view: one more client of the console service."""
