"""Which dataset rows a step trains on, and which of them are at fault."""
