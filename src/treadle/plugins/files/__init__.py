"""Reading, writing and searching the files of one folder."""

from treadle.plugins.files.plugin import Files
from treadle.plugins.files.private import PRIVATE

__all__ = ["PRIVATE", "Files"]
