"""Anthropic Messages, as Vertex AI serves it."""

from urllib.parse import quote

from msgspec import Raw, json

from treadle.models.protocols.anthropic import Anthropic
from treadle.models.protocols.base import Json


class VertexAnthropic(Anthropic):
    def path(self, model: str, stream: bool) -> str:
        method = "streamRawPredict" if stream else "rawPredict"
        return f"/publishers/anthropic/models/{quote(model, safe='@')}:{method}"

    def finish_body(self, body: Json) -> Json:
        body = {"anthropic_version": "vertex-2023-10-16", **super().finish_body(body)}
        body.pop("model", None)
        # Vertex AI takes no mark for the whole request, so it goes on the user's last block.
        mark, (*earlier, last) = body.pop("cache_control", None), body["messages"]
        if mark and (item := bytes(last)).startswith(b'{"role":"user"'):
            marked = b'%s,"cache_control":%s}]}' % (item[:-3], json.encode(mark))
            body["messages"] = [*earlier, Raw(marked)]
        return body


PROTOCOL = VertexAnthropic()
