"""Variables, the ops that change them, and their scopes."""
