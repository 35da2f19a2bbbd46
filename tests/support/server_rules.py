"""What real providers demand of a request, and a view of one that is the same in every protocol."""

import json
import re
from dataclasses import dataclass, field
from hashlib import sha256

PROTOCOLS = {
    "openai-chat": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/messages",
    "gemini": "enerateContent",
}


class Refused(AssertionError):
    """A provider would answer 400."""


@dataclass
class Seen:
    """A request. `turns` has (kind, text) pairs: user, assistant, call (its name) and result."""

    protocol: str
    body: dict
    system: str = ""
    turns: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    """Their names."""
    forced_tool: str | None = None
    call_ids: list = field(default_factory=list)
    signatures: int = 0
    """How many pieces of reasoning were echoed."""
    media: int = 0
    url: str = ""
    headers: dict = field(default_factory=dict)
    tokens: int = 0

    @property
    def results(self):
        return [text for kind, text in self.turns if kind == "result"]

    @property
    def user_texts(self):
        return [text for kind, text in self.turns if kind == "user"]

    @property
    def last(self):
        """The text of the last turn."""
        return self.turns[-1][1]

    def signature(self):
        """What this server signs the reasoning of its next reply with."""
        if self.protocol != "anthropic":
            return f"sig-{self.protocol}".ljust(24, "0")
        # Bound to the system prompt and all that came before. A paused reply shares its prefix.
        turns = list(self.turns)
        while turns and turns[-1][0] in ("assistant", "call"):
            turns.pop()
        return sha256(json.dumps([self.system, turns]).encode()).hexdigest()


def check(protocol, body):
    """Raise `Refused` if a provider would refuse this body, and otherwise return it as a `Seen`."""
    reading = _Reading(Seen(protocol, body))
    getattr(reading, protocol.replace("-", "_"))(body)
    reading.settle()
    seen = reading.seen
    _demand(seen.turns, "At least one message is required.")
    _demand(len(set(seen.tools)) == len(seen.tools), "Tool names must be unique.")
    _demand(seen.forced_tool in (None, *seen.tools), "tool_choice names a tool that is not given.")
    _demand(body.get("tools") != [], "tools must not be empty.")
    return seen


def _demand(condition, message):
    if not condition:
        raise Refused(message)


class _Reading:
    def __init__(self, seen):
        self.seen = seen
        self.unanswered = []

    def settle(self):
        _demand(not self.unanswered, f"Calls with no result straight after: {self.unanswered}.")

    def name(self, name):
        _demand(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII), f"Invalid name {name!r}.")
        return name

    def tool(self, name, schema):
        self.seen.tools.append(self.name(name))
        _demand(schema.get("type") == "object", f"{name}: the schema must be of type object.")
        _demand(schema.keys().isdisjoint(("anyOf", "oneOf", "allOf")), f"{name}: root combinator.")

    def text(self, content):
        if isinstance(content, str):
            return content
        texts = [part["text"] for part in content if "text" in part]
        self.seen.media += sum(not part.keys() & {"text", "thinking"} for part in content)
        return "\n\n".join(texts)

    def say(self, role, content):
        if role == "user":
            self.settle()
        _demand(content, f"A {role} message must not be empty.")
        self.seen.turns.append((role, self.text(content)))

    def call(self, id, name, arguments):
        _demand(re.fullmatch(r"[\w.:-]{1,64}", id), f"Invalid call id {id!r}.")
        _demand(id not in self.seen.call_ids, f"Call ids must be unique: {id!r}.")
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = None
        _demand(isinstance(arguments, dict), "The arguments of a call must be a JSON object.")
        self.seen.call_ids.append(id)
        self.unanswered.append(id)
        self.seen.turns.append(("call", self.name(name)))

    def result(self, id, content):
        _demand(id in self.unanswered, f"The result {id!r} does not follow its call.")
        self.unanswered.remove(id)
        self.seen.turns.append(("result", self.text(content)))

    def signed(self, signature):
        _demand(signature == self.seen.signature(), "Invalid signature in reasoning.")
        self.seen.signatures += 1

    def openai_chat(self, body):
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                self.tool(tool["function"]["name"], tool["function"]["parameters"])
        if isinstance(body.get("tool_choice"), dict):
            self.seen.forced_tool = body["tool_choice"]["function"]["name"]
        for place, message in enumerate(body["messages"]):
            role, content = message["role"], message.get("content")
            if role == "system":
                _demand(place == 0, "The system message must be first.")
                self.seen.system = self.text(content)
            elif role == "tool":
                media = self.seen.media
                self.result(message["tool_call_id"], content)
                _demand(self.seen.media == media, "A tool message holds only text.")
            else:
                self.settle()
                self.seen.signatures += bool(message.get("reasoning_content"))
                if content or not message.get("tool_calls"):
                    self.say(role, content)
                for call in message.get("tool_calls", ()):
                    self.call(call["id"], **call["function"])

    def openai_responses(self, body):
        self.seen.system = body.get("instructions", "")
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                self.tool(tool["name"], tool["parameters"])
        if isinstance(choice := body.get("tool_choice"), dict) and choice["type"] == "mcp":
            labels = [tool.get("server_label") for tool in body.get("tools", ())]
            _demand(choice["server_label"] in labels, "tool_choice names an unknown server.")
        elif isinstance(choice, dict):
            self.seen.forced_tool = choice["name"]
        reasoned = False
        for item, following in zip(body["input"], [*body["input"][1:], {}], strict=False):
            kind = item.get("type", "message")
            if kind == "reasoning":
                self.signed(item.get("encrypted_content"))
                _demand(following.get("id"), "A reasoning item needs its following item.")
                reasoned = True
            elif kind == "function_call":
                _demand(reasoned or "id" not in item, "A call's id needs its reasoning item.")
                self.call(item["call_id"], item["name"], item["arguments"])
            elif kind == "function_call_output":
                self.result(item["call_id"], item["output"])
                reasoned = False
            elif item.get("role") == "developer":
                _demand(item is body["input"][0], "Only the first message may be the developer's.")
                self.seen.system = item["content"]
            elif kind == "message":
                self.say(item["role"], item["content"])

    def anthropic(self, body):
        _demand(body.get("max_tokens"), "max_tokens is required.")
        self.seen.system = self.text(body.get("system", ""))
        for tool in body.get("tools", ()):
            if "input_schema" in tool:
                self.tool(tool["name"], tool["input_schema"])
        self.seen.forced_tool = body.get("tool_choice", {}).get("name")
        for place, message in enumerate(body["messages"]):
            role = message["role"]
            _demand(role == ("user", "assistant")[place % 2], "Roles must alternate, user first.")
            _demand(message["content"], "A message must not be empty.")
            if role == "assistant":
                self.settle()
            for block in message["content"]:
                if block["type"] == "thinking":
                    self.signed(block["signature"])
                elif block["type"] == "tool_use":
                    _demand(re.fullmatch(r"[\w-]+", block["id"]), "Invalid tool_use id.")
                    self.call(block["id"], block["name"], block["input"])
                elif block["type"] == "tool_result":
                    self.result(block["tool_use_id"], block["content"])
                elif block["type"] in ("text", "image", "document"):
                    _demand(block.get("text", "media").strip(), "Text must not be blank.")
                    self.say(role, [block])

    def gemini(self, body):
        self.seen.system = self.text(body.get("systemInstruction", {}).get("parts", ""))
        for group in body.get("tools", ()):
            for tool in group.get("functionDeclarations", ()):
                self.tool(tool["name"], tool["parametersJsonSchema"])
        calling = body.get("toolConfig", {}).get("functionCallingConfig", {})
        self.seen.forced_tool = calling.get("allowedFunctionNames", [None])[0]
        before = "model"
        for content in body["contents"]:
            role = {"user": "user", "model": "assistant"}[content["role"]]
            _demand(content["parts"], "A turn must have parts.")
            _demand("user" in (before, role), "A model turn must follow a user turn.")
            before = role
            if role == "assistant":
                self.settle()
            for part in content["parts"]:
                signature = part.get("thoughtSignature")
                if signature not in (None, "skip_thought_signature_validator"):
                    self.signed(signature)
                if call := part.get("functionCall"):
                    _demand(signature or self.unanswered, "The first call needs a signature.")
                    self.call(call["id"], call["name"], call["args"])
                elif response := part.get("functionResponse"):
                    _demand([response["id"]] == self.unanswered[:1], "Results go in call order.")
                    self.result(response["id"], *response["response"].values())
                elif part.keys() & {"inlineData", "fileData"} or part.get("text"):
                    self.say(role, [part])
            if role == "user":
                self.settle()
