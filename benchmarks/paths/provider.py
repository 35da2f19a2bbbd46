"""A model server that follows the plan in each prompt. It prints its two URLs.

It refuses what a provider would, and any tool result that is not the expected one.
"""

import asyncio
import json
import re
import ssl
import sys
from itertools import count

import trustme
from aiohttp import web

from benchmarks.paths.workload import Plan, prose
from tests.support.server import PROTOCOLS, Answer, Call, Refused, _frame, check
from tests.support.server_replies import render

NOTES = json.dumps({"task": ["Search the orders."], "findings": [prose(80, n) for n in range(9)]})
IMAGE_TOKENS = 1000
numbers = count()
items: dict[int, str] = {}


def written(call: Call, markup: str) -> Call | str:
    pairs = [(k, v if isinstance(v, str) else json.dumps(v)) for k, v in call.arguments.items()]
    if markup == "xml":
        body = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in pairs)
        return f'<tool_call name="{call.name}">\n{body}</tool_call>\n'
    if markup == "natural":
        body = "".join(f"{key}: {json.dumps(value)}\n" for key, value in call.arguments.items())
        return f"[action: {call.name}]\n{body}[/action]\n"
    if markup == "constrained":
        return json.dumps({"reply": [{"tool": call.name, "arguments": call.arguments}]})
    return call


def steps_done(seen, plan: Plan) -> int:
    if plan.markup in ("xml", "natural", "constrained"):
        return sum(kind == "assistant" for kind, _ in seen.turns)
    # The id says, since compaction takes earlier steps out of the request.
    return int(seen.call_ids[-1].split("_")[1]) + 1 if seen.turns[-1][0] == "result" else 0


def parts(seen):
    if not seen.tools and "notes" in seen.system:  # The summariser.
        return NOTES
    plan = next(filter(None, map(Plan.within, reversed(seen.user_texts))))
    done = steps_done(seen, plan)
    if done and not all(plan.expect in text for _, text in seen.turns[-plan.calls :]):
        raise Refused(f"Wrong result: {seen.last[:300]}")
    if done < plan.steps:
        name = next((it for it in seen.tools if re.match(plan.tool, it)), plan.tool)
        # The calls differ, as a runtime may stop a model that repeats itself.
        varied = next(key for key, value in plan.arguments.items() if isinstance(value, str))
        calls = (
            Call(
                name,
                plan.arguments | {varied: f"{plan.arguments[varied]} #{number}"},
                f"call_{done}_{number}",
            )
            for number, _ in zip(numbers, range(plan.calls), strict=False)
        )
        return [written(call, plan.markup) for call in calls]
    if plan.fails:
        raise Refused("The plan says to fail.")
    return json.dumps({"answer": plan.text}) if plan.markup == "constrained" else plan.text


async def respond(request):
    protocol = next(name for name, end in PROTOCOLS.items() if end in request.path)
    body = json.loads(await request.content.read())
    try:
        seen = check(protocol, usual(body))
        said = parts(seen)
    except Refused as refusal:
        return web.json_response({"error": {"message": str(refusal)}}, status=400)
    tokens = sum(len(text) for _, text in seen.turns) // 4 + seen.media * IMAGE_TOKENS
    events, whole = render(seen, Answer(said, input_tokens=tokens, piece=4), next(numbers))
    if body.get("stream") or "alt=sse" in request.raw_path:
        # One write, so that a client's cost does not depend on how the two were scheduled.
        stream = b"".join(_frame(protocol, filled(event)) for event in events)
        return web.Response(body=stream, content_type="text/event-stream")
    return web.json_response(filled(whole))


def usual(body):
    """A peer's request, where it is valid in ways that the tests' rules do not know."""
    for item in body.get("input", ()):
        item.pop("id", None)
    for group in body.get("tools", ()):
        for tool in group.get("functionDeclarations", ()):
            tool["parametersJsonSchema"] = {"type": "object"}
    for place, content in enumerate(body.get("contents", ())):
        for part in content["parts"]:
            part["thoughtSignature"] = "skip_thought_signature_validator"
            if call := part.get("functionCall") or part.get("functionResponse"):
                call.setdefault("id", f"call_{(place - 1) // 2}_0")
    return body


def filled(event):
    """With the fields that real replies have, and that only vendors' SDKs demand."""
    if event == "[DONE]":
        return event
    if "choices" in event:
        kind = "chat.completion" + (".chunk" if "delta" in str(event["choices"]) else "")
        if usage := event.get("usage"):
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        return event | {"object": kind, "created": 1_800_000_000}
    if "response" in event:
        event = event | {"response": filled(event["response"])}
    if event.get("id", "").startswith("resp_"):
        if usage := event.get("usage"):
            usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
            usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
            usage["output_tokens_details"] = {"reasoning_tokens": 0}
        return {"object": "response", "created_at": 1_800_000_000, "output": []} | event
    if item := event.get("item"):
        items[event["output_index"]] = item["id"]
        empty = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        return event | {"item": empty | {"status": "completed"} | item}
    if "output_index" in event:
        return event | {"item_id": items[event["output_index"]], "content_index": 0, "logprobs": []}
    if event.get("type") == "message_start":
        return event | {"message": event["message"] | {"role": "assistant", "content": []}}
    return event | {"role": "assistant"} if event.get("type") == "message" else event


async def serve(certificate_file):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(certificate_file)
    runner = web.ServerRunner(web.Server(respond, access_log=None))
    await runner.setup()
    for tls in (None, context):
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
    plain, secure = (port for _, port in runner.addresses)
    print(f"http://127.0.0.1:{plain}/v1 https://127.0.0.1:{secure}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
