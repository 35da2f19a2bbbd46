"""What plugins often need beside the names in `treadle`. The built-in ones use nothing else."""

from treadle.concurrency.loops import LoopThread
from treadle.concurrency.tasks import uninterrupted
from treadle.errors import needs_extra, unknown_name
from treadle.models.failures import failure as api_error
from treadle.models.secrets import is_key
from treadle.plugins.kit.http import http_request
from treadle.plugins.kit.private import PRIVATE, Private, importable_in
from treadle.plugins.kit.processes import supervised
from treadle.plugins.kit.ranking import Ranking, passages
from treadle.sessions.effects import note_kept, open_record
from treadle.sessions.manage import on_erase, remove_tree
from treadle.tools.base import Parked
from treadle.tools.calling import call_maybe_async
from treadle.tools.redaction import redacted
from treadle.tools.reserved import reserve, reserved
from treadle.tools.results import clip, storable, to_content
from treadle.types.messages import text_of
from treadle.types.principal import OPERATOR

RECALL = "recall"
"""The tool that reads what was clipped or compacted, where a plugin provides it."""

__all__ = [
    "OPERATOR",
    "PRIVATE",
    "RECALL",
    "LoopThread",
    "Parked",
    "Private",
    "Ranking",
    "api_error",
    "call_maybe_async",
    "clip",
    "http_request",
    "importable_in",
    "is_key",
    "needs_extra",
    "note_kept",
    "on_erase",
    "open_record",
    "passages",
    "redacted",
    "remove_tree",
    "reserve",
    "reserved",
    "storable",
    "supervised",
    "text_of",
    "to_content",
    "uninterrupted",
    "unknown_name",
]
