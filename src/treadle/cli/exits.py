"""Exit codes."""

COMPLETED = 0
FAILED = 1
USAGE = 2
WAITING = 3
INTERRUPTED = 130

OF_STATUS = {"completed": COMPLETED, "failed": FAILED, "waiting": WAITING, "cancelled": INTERRUPTED}
