"""What is remembered of a long run, in bounded memory: on the server and in a recording."""
