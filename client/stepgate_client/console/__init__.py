"""The console: at a prompt, or driven by a script."""
