"""Native calls, after the model has weighed each tool from a description in prose."""

from msgspec.structs import replace

from treadle.models.request import Request
from treadle.models.strategies import Strategy, remembered
from treadle.models.strategies.prose import describe_tools

WEIGHING = """\
Before each reply, weigh every one of these tools in turn: is it needed now, YES or NO? \
Call each tool that is a YES, and no other. If all are NO, just answer. \
Keep the verdicts out of your answer."""


class NLT(Strategy):
    def encode(self, request: Request) -> Request:
        if not request.tools:
            return request
        system = remembered(request, self, (request.system, request.tools), lambda: _text(request))
        return replace(request, system=system)


def _text(request: Request) -> str:
    paragraphs = (request.system, "Your tools:", describe_tools(request.tools), WEIGHING)
    return "\n\n".join(filter(None, paragraphs))
