"""Jobs, workers and stops: plain state, with no transport and no terminal."""
