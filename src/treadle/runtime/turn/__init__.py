"""One turn: what plugins see of it, its requests, its limits and the loop that drives it."""
