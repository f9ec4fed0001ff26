"""Whether a job has stopped moving, who waits for whom, and for how long they may."""
