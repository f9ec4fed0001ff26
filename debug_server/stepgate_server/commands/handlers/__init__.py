"""The commands themselves. Importing a module declares its commands."""
