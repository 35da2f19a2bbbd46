"""A loopback Bedrock. It holds requests to botocore's model of the service, and to its rules."""

import json
import struct
from base64 import b64decode
from functools import cache
from urllib.parse import unquote
from zlib import crc32

from aiohttp import web
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.session import Session
from botocore.validate import ParamValidator

from tests.support.server import Server, Verbatim, _send

EVENTS = "application/vnd.amazon.eventstream"
USAGE = {"inputTokens": 20, "outputTokens": 5, "totalTokens": 25}


def frame(kind, payload, message_type="event"):
    named = {f":{message_type}-type": kind, ":message-type": message_type}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
        for k, v in named.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(headers) + len(data) + 16, len(headers))
    start = prelude + crc32(prelude).to_bytes(4) + headers + data
    return start + crc32(start).to_bytes(4)


def delta(index, **content):
    return frame("contentBlockDelta", {"contentBlockIndex": index, "delta": content})


def call(id, name, **arguments):
    return {"toolUse": {"toolUseId": id, "name": name, "input": arguments}}


def frames(blocks, reason):
    yield frame("messageStart", {"role": "assistant"})
    for index, block in enumerate(blocks):
        place = {"contentBlockIndex": index}
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            yield frame("contentBlockStart", place | {"start": start})
            text = json.dumps(use["input"])
            yield from (delta(index, toolUse={"input": each}) for each in (text[:3], text[3:]))
        elif thought := block.get("reasoningContent"):
            for name, value in thought["reasoningText"].items():
                yield delta(index, reasoningContent={name: value})
        elif cited := block.get("citationsContent"):
            yield from (delta(index, **each) for each in cited["content"])
            yield from (delta(index, citation=each) for each in cited["citations"])
        else:
            yield from (delta(index, text=each) for each in (block["text"][:2], block["text"][2:]))
        yield frame("contentBlockStop", place)
    yield frame("messageStop", {"stopReason": reason})
    yield frame("metadata", {"usage": USAGE, "metrics": {"latencyMs": 1}})


@cache
def _request_shape():
    return Session().get_service_model("bedrock-runtime").shape_for("ConverseRequest")


def _with_bytes(node):
    return node | {"bytes": b64decode(node["bytes"])} if node.keys() == {"bytes"} else node


def check(model, body):
    """Fail if Bedrock would refuse this body."""
    typed = json.loads(json.dumps(body), object_hook=_with_bytes)
    report = ParamValidator().validate(typed | {"modelId": model}, _request_shape())
    assert not report.has_errors(), report.generate_report()
    names, waiting = [], []
    for place, message in enumerate(body["messages"]):
        hosted = ("server_tool_use", "nova_code_interpreter_result")
        blocks = [b for b in message["content"] if not any(kind in str(b) for kind in hosted)]
        kinds = [next(iter(block)) for block in blocks]
        assert message["role"] == ("user", "assistant")[place % 2], "Roles must alternate."
        assert blocks and all(block.get("text", "-").strip() for block in blocks), "Blank text."
        assert "document" not in kinds or "text" in kinds, "A document needs text."
        assert ("document", "cachePoint") not in zip(kinds, kinds[1:], strict=False)  # noqa: RUF007
        assert "toolResult" not in kinds or "document" not in kinds
        assert "toolUse" not in kinds or "toolConfig" in body, "toolConfig must be defined."
        assert [b["toolResult"]["toolUseId"] for b in blocks if "toolResult" in b] == waiting
        waiting = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        names += [block["document"]["name"] for block in blocks if "document" in block]
    assert len(set(names)) == len(names), "Documents need names of their own."


class Bedrock(Server):
    """A step is text, a list of blocks, a pair of that and a stop reason, or a `Verbatim`.

    With `credentials`, a request must be signed with them. `requests` has (headers, body) pairs.
    """

    def __init__(self, *script, credentials=None, region="eu-west-3", **options):
        super().__init__(*script, **options)
        self.credentials, self.region = credentials, region

    def model(self, name="us.anthropic.claude-sonnet-4-6", **options):
        from treadle import Model

        sign_in = {} if self.credentials else {"api_key": "made-up"}
        return Model(f"bedrock:{name}", base_url=self.url, **sign_in | options)

    def _is_signed(self, request, raw):
        _, names, signature = request.headers["Authorization"].split(", ")
        names = names.removeprefix("SignedHeaders=").split(";")
        headers = {name: request.headers[name] for name in names}
        arrived = AWSRequest("POST", f"http://{request.host}{request.raw_path}", headers, raw)
        arrived.context["timestamp"] = request.headers["X-Amz-Date"]
        signer = SigV4Auth(self.credentials, "bedrock", self.region)
        text = signer.string_to_sign(arrived, signer.canonical_request(arrived))
        return signature == f"Signature={signer.signature(text, arrived)}"

    async def _handle(self, request):
        raw = await request.content.read()
        *_, model, method = request.raw_path.split("/")
        if self.credentials and not self._is_signed(request, raw):
            self.refused.append(problem := "The security token included in the request is expired")
            return web.json_response({"Message": problem}, status=403)
        try:
            check(unquote(model), body := json.loads(raw))
        except AssertionError as refusal:
            return web.json_response({"message": f"Refused: {refusal}"}, status=400)
        self.requests.append((request.headers, body))
        step = self.script.popleft() if self.script else self.default
        if isinstance(step, Verbatim):
            return await _send(request, step)
        blocks, reason = step if isinstance(step, tuple) else (step, "end_turn")
        blocks = [{"text": blocks}] if isinstance(blocks, str) else blocks
        if method == "converse-stream":
            return await _send(request, Verbatim([*frames(blocks, reason)], content_type=EVENTS))
        output = {"message": {"role": "assistant", "content": blocks}}
        return web.json_response({"output": output, "stopReason": reason, "usage": USAGE})
