"""What a TF1 script uses around its graph: flags, logging and files."""
