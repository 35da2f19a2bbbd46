import os

collect_ignore = [] if os.environ.get("TREADLE_RECORDINGS") else ["test_recordings.py"]
