"""The one path that every call takes, whoever asks for it."""
