"""Reading, writing and searching the files of one folder."""

from treadle.plugins.files.plugin import Files

__all__ = ["Files"]
