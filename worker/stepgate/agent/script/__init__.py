"""The script's own Python: its frames, its values, and stops on its lines."""
