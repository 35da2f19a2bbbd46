"""One scripted answer, written in each protocol, as a stream and whole."""

import json
from dataclasses import dataclass, field, replace


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)
    """A string is sent as it is, where the protocol can carry broken JSON."""
    id: str | None = None

    @property
    def text(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)

    @property
    def value(self):
        try:
            return json.loads(self.text)
        except ValueError:
            return {}


@dataclass
class Think:
    """Reasoning, which is signed where the protocol signs it."""

    text: str


@dataclass
class Answer:
    parts: str | Call | Think | list = ""
    finish: str = "stop"
    """Or "length", "refusal", or, on anthropic and gemini, "pause"."""
    input_tokens: int | None = None
    """By default, a quarter of the request's bytes."""
    output_tokens: int = 10
    fault: str | None = None
    """What happens in place of the finish: "drop", "end", "hang" or "error"."""
    delay: float = 0
    """Seconds after each event."""
    piece: int = 8
    """Characters in a delta."""

    def pieces(self, text):
        return [text[at : at + self.piece] for at in range(0, len(text), self.piece)]

    def reason(self, **names):
        has_calls = any(isinstance(part, Call) for part in self.parts)
        return names["calls" if has_calls and self.finish == "stop" else self.finish]


def render(seen, answer, number):
    """The events of the stream, and the body that is not streamed."""
    given = answer.parts if isinstance(answer.parts, list | tuple) else [answer.parts]
    parts = [
        replace(part, id=f"call_{number}_{place}")
        if isinstance(part, Call) and part.id is None
        else part
        for place, part in enumerate(given)
        if part != ""
    ]
    tokens = seen.tokens if answer.input_tokens is None else answer.input_tokens
    answer = replace(answer, parts=parts, input_tokens=tokens)
    return _WRITERS[seen.protocol](seen, answer, number)


def _chat(seen, answer, number):
    deltas, message = [{"role": "assistant"}], {"role": "assistant", "content": None}
    for part in answer.parts:
        if isinstance(part, Call):
            calls = message.setdefault("tool_calls", [])
            call, at = {"id": part.id, "type": "function"}, {"index": len(calls)}
            calls.append(call | {"function": {"name": part.name, "arguments": part.text}})
            fragments = [call | {"function": {"name": part.name, "arguments": ""}}]
            fragments += [{"function": {"arguments": piece}} for piece in answer.pieces(part.text)]
            deltas += [{"tool_calls": [at | fragment]} for fragment in fragments]
        else:
            key, text = (
                ("reasoning_content", part.text) if isinstance(part, Think) else ("content", part)
            )
            message[key] = (message.get(key) or "") + text
            deltas += [{key: piece} for piece in answer.pieces(text)]
    reason = answer.reason(
        stop="stop", calls="tool_calls", length="length", refusal="content_filter"
    )
    head = {"id": f"chat_{number}", "model": seen.body["model"]}
    usage = {"prompt_tokens": answer.input_tokens, "completion_tokens": answer.output_tokens}
    events = [head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
    events += [head | {"choices": [], "usage": usage}, "[DONE]"]
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return events, head | {"choices": [choice], "usage": usage}


def _responses(seen, answer, number):
    head = {"id": f"resp_{number}", "model": seen.body["model"]}
    events, output = [{"type": "response.created", "response": head}], []
    for index, part in enumerate(answer.parts):
        if isinstance(part, Call):
            item = {"type": "function_call", "call_id": part.id, "name": part.name}
            kind, text, rest = "function_call_arguments", part.text, {"arguments": part.text}
        elif isinstance(part, Think):
            item, kind, text = {"type": "reasoning"}, "reasoning_summary_text", part.text
            summary = [{"type": "summary_text", "text": text}]
            rest = {"summary": summary, "encrypted_content": seen.signature()}
        else:
            item, kind, text = {"type": "message", "role": "assistant"}, "output_text", part
            rest = {"content": [{"type": "output_text", "text": text, "annotations": []}]}
        item["id"], at = f"item_{number}_{index}", {"output_index": index}
        output.append(item | rest)
        events.append({"type": "response.output_item.added", "item": item} | at)
        events += [{"type": f"response.{kind}.delta", "delta": p} | at for p in answer.pieces(text)]
        events.append({"type": "response.output_item.done", "item": output[-1]} | at)
    reason = answer.reason(
        stop=None, calls=None, length="max_output_tokens", refusal="content_filter"
    )
    whole = head | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
    }
    return [*events, {"type": f"response.{whole['status']}", "response": whole}], whole


def _anthropic(seen, answer, number):
    usage = {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens}
    head = {
        "id": f"msg_{number}",
        "type": "message",
        "model": seen.body.get("model"),
        "usage": usage,
    }
    events, content = [{"type": "message_start", "message": head}, {"type": "ping"}], []
    for index, part in enumerate(answer.parts):
        if isinstance(part, Call):
            start = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": p} for p in answer.pieces(part.text)
            ]
            content.append(start | {"input": part.value})
        elif isinstance(part, Think):
            start = {"type": "thinking", "thinking": ""}
            deltas = [{"type": "thinking_delta", "thinking": p} for p in answer.pieces(part.text)]
            deltas.append({"type": "signature_delta", "signature": seen.signature()})
            content.append(start | {"thinking": part.text, "signature": seen.signature()})
        else:
            start = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in answer.pieces(part)]
            content.append(start | {"text": part})
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    reason = answer.reason(
        stop="end_turn",
        calls="tool_use",
        length="max_tokens",
        refusal="refusal",
        pause="pause_turn",
    )
    events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})
    return [*events, {"type": "message_stop"}], head | {"content": content, "stop_reason": reason}


def _gemini(seen, answer, number):
    parts, signature, is_broken = [], {}, False
    for part in answer.parts:
        if isinstance(part, Think):  # Its signature goes on the part after it.
            parts += [{"text": piece, "thought": True} for piece in answer.pieces(part.text)]
            signature = {"thoughtSignature": seen.signature()}
            continue
        if isinstance(part, Call) and not part.value and part.text not in ("", "{}"):
            is_broken = True  # Gemini never sends broken arguments.
            continue
        if isinstance(part, Call):
            new = [{"functionCall": {"id": part.id, "name": part.name, "args": part.value}}]
        else:
            new = [{"text": piece} for piece in answer.pieces(part)]
        parts += [new[0] | signature, *new[1:]]
        signature = {}
    reason = answer.reason(
        stop="STOP", calls="STOP", length="MAX_TOKENS", refusal="SAFETY", pause="CONTINUATION"
    )
    if is_broken and reason == "STOP":
        reason = "MALFORMED_FUNCTION_CALL"
    end = {"finishReason": reason}
    if answer.finish == "pause":
        end["continuationToken"] = f"token{number:03}"
    usage = {"promptTokenCount": answer.input_tokens, "candidatesTokenCount": answer.output_tokens}

    def chunk(parts, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {"candidates": [candidate], "usageMetadata": usage, "responseId": f"r{number}"}

    return [*(chunk([part]) for part in parts), chunk([], **end)], chunk(parts, **end)


_WRITERS = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
}
