"""Sessions, turns, the pipeline of calls, and what a plugin can do.

Interfaces import from here only. The names beyond `__all__` are for them, and are not public.
"""

from treadle.runtime.access import RateLimit
from treadle.runtime.budgets import Budget
from treadle.runtime.calls.checks import MCP_PREFIX as MCP_PREFIX
from treadle.runtime.calls.repeats import identity as identity
from treadle.runtime.config import UNSHARED as UNSHARED
from treadle.runtime.config import Approver as Approver
from treadle.runtime.config import Dispatcher
from treadle.runtime.config import Options as Options
from treadle.runtime.hooks import Call, Plugin
from treadle.runtime.hooks import Hooks as Hooks
from treadle.runtime.host import Host, plugin
from treadle.runtime.runtime import Delegate as Delegate
from treadle.runtime.session.retries import Hopeless as Hopeless
from treadle.runtime.session.retries import Retries as Retries
from treadle.runtime.session.session import Session
from treadle.runtime.session.stream import RunStream
from treadle.runtime.session.waking import Woken
from treadle.runtime.turn.setup import past_request
from treadle.runtime.turn.turn import Turn

__all__ = [
    "Budget",
    "Call",
    "Dispatcher",
    "Host",
    "Plugin",
    "RateLimit",
    "RunStream",
    "Session",
    "Turn",
    "Woken",
    "past_request",
    "plugin",
]
