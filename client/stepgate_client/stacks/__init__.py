"""`stepgate stacks`: diagnose a job that knows nothing of Stepgate, from outside."""
