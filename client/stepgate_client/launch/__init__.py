"""What `stepgate run` and `stepgate check` share: the job's process, and its findings."""
