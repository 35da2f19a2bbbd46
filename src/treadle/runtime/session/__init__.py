"""Who runs a session's turns, and how input reaches them."""
