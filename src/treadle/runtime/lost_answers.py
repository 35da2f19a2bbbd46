"""Errors that leave it open whether a tool's own request had its effect."""

import re
from asyncio import CancelledError

# Client libraries share no base class for these, and not all of them chain the socket's error.
_LOST = re.compile(
    "Timeout|TimedOut|DeadlineExceeded|Disconnected|BrokenPipe|Connection(Reset|Aborted|Closed)"
    "|ProtocolError|IncompleteRead|^(Read|ClientPayload|ClientOS|SSLEOF)Error"
)
# Not `ConnectionTimeout`, which is what Elasticsearch calls any time-out.
_NEVER_SENT = re.compile("(Connect|Pool)Timeout|ConnectionTimeoutError|ClientConnector")


def is_lost_answer(error: BaseException) -> bool:
    """Whether the error, or one that caused it, is a time-out or a connection that broke."""
    if isinstance(error, CancelledError):  # What the tool was waiting for was broken off.
        return True
    errors = [error]
    for each in errors:
        names = [kind.__name__ for kind in type(each).__mro__]
        if any(map(_NEVER_SENT.match, names)):
            continue
        if any(map(_LOST.search, names)):
            return True
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        causes = (each.__cause__ or each.__context__, *grouped)
        errors += [cause for cause in causes if cause and cause not in errors]
    return False
