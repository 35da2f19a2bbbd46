"""What `Shell` and `Files` share: the folder, whose it is, and the gate that guards it."""

from treadle.plugins.workspace.entries import HEAD_BYTES, Entry, Folder, reach
from treadle.plugins.workspace.executor import Command, Executor
from treadle.plugins.workspace.gate import Gate
from treadle.plugins.workspace.git import system_program
from treadle.plugins.workspace.mirror import Mirror, size_of
from treadle.plugins.workspace.own import OwnFolder
from treadle.plugins.workspace.workspace import Workspace, as_workspace

__all__ = [
    "HEAD_BYTES",
    "Command",
    "Entry",
    "Executor",
    "Folder",
    "Gate",
    "Mirror",
    "OwnFolder",
    "Workspace",
    "as_workspace",
    "reach",
    "size_of",
    "system_program",
]
