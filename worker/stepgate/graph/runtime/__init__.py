"""Running a graph: sessions, plans, the executor and replays."""
