"""Tasks, threads and event loops. Nothing here knows about agents."""
