"""The loop, the tool pipeline, the plugin host and `Session`."""

from treadle.runtime.access import RateLimit
from treadle.runtime.config import Dispatcher
from treadle.runtime.host import Call, Host
from treadle.runtime.requests import past_request
from treadle.runtime.session import Session
from treadle.runtime.stack import Plugin, plugin
from treadle.runtime.stream import RunStream
from treadle.runtime.turn import Turn

__all__ = [
    "Call",
    "Dispatcher",
    "Host",
    "Plugin",
    "RateLimit",
    "RunStream",
    "Session",
    "Turn",
    "past_request",
    "plugin",
]
