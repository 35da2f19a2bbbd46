"""Ollama drops what does not fit its window, often of 4,096 tokens, and does not say so."""

from typing import Any

import aiohttp
from msgspec import json

from treadle.errors import ContextOverflow, ModelError
from treadle.models.arguments import to_json
from treadle.models.failures import failure
from treadle.models.http.endpoint import Endpoint
from treadle.models.http.pool import current_pool
from treadle.models.providers.target import host_of
from treadle.models.request import Attempt, Request
from treadle.types.live import Emit
from treadle.types.reply import Reply

_TEMPLATE_TOKENS = 512  # Room for what a template adds, such as how to call tools.


class OllamaEndpoint(Endpoint):
    """Learns the window, so that compaction can keep within it, and refuses what would be cut."""

    _asked = False

    async def begin(self, request: Request, native: Request) -> Attempt:
        attempt = await super().begin(request, native)
        is_hosted = host_of(self.target.base_url) == "ollama.com"  # That host cuts nothing.
        if not (self._asked or is_hosted):
            await self._ask_window()
        window = self.context_window or self.options.get("context_window")
        if not window or is_hosted:
            return attempt
        overflow = ContextOverflow(
            f"Ollama would cut this request: its maximum context length is {window} tokens. "
            "Start it with a larger OLLAMA_CONTEXT_LENGTH, or set the model's num_ctx."
        )
        body = b"".join(self.writer.write(request, native)[0])
        # No token of text is shorter than a byte.
        surely_fits = len(body) + _TEMPLATE_TOKENS <= window and b'"image_url"' not in body

        async def uncut_attempt(emit: Emit | None) -> Reply:
            if not surely_fits and await self._overflows(json.decode(body)):
                raise overflow
            reply = await attempt(emit)
            if reply.usage.total_tokens > window:  # The prompt's start made room for the reply.
                raise overflow
            return reply

        return uncut_attempt

    async def _overflows(self, body: dict[str, Any]) -> bool:
        """Only Ollama's own API can be told not to cut. The real request reuses what it reads."""
        trial = {
            "model": body["model"],
            "messages": list(map(_native, body.get("messages", ()))),
            "tools": body.get("tools"),
            "stream": False,
            "truncate": False,
            "options": {"num_predict": 1},
        }
        try:
            await self._call("POST", "chat", to_json(trial))
        except (aiohttp.ClientError, ModelError, TimeoutError, ValueError) as error:
            return isinstance(error, ContextOverflow)  # Of any other, the request itself will tell.
        return False

    async def _ask_window(self) -> None:
        try:  # With no prompt, `generate` only loads the model.
            await self._call("POST", "generate", to_json({"model": self.target.model}))
            loaded = await self._call("GET", "ps")
        except ModelError as error:
            self._asked = error.status not in (None, 404)  # The model may yet be pulled.
        except (aiohttp.ClientError, TimeoutError, ValueError):
            pass  # The request itself will say what is wrong.
        else:
            name, self._asked = self.target.model.lower(), True
            for each in loaded.get("models") or ():
                if each.get("name", "").lower() in (name, f"{name}:latest"):
                    self.context_window = each.get("context_length")

    async def _call(self, method: str, path: str, body: bytes = b"") -> Any:
        route, pool = self._route, current_pool()
        assert route
        root = route.url.path.rpartition("/v1/")[0]
        url = route.url.with_path(f"{root}/api/{path}", keep_query=True)
        async with pool.http.request(
            method,
            url,
            data=body or None,
            headers=await self.signed_headers(method, str(url), [body]),
            allow_redirects=False,
            proxy=route.proxy or pool.proxy_for(route.url),
            ssl=route.tls,
            timeout=aiohttp.ClientTimeout(total=route.stall_timeout, sock_connect=30),
        ) as response:
            if not response.ok:
                raise failure(await response.read(), response.status)
            return await response.json()


def _native(message: dict[str, Any]) -> dict[str, Any]:
    """A message of OpenAI Chat, as Ollama's own API takes it."""
    native = message | {"thinking": message.get("reasoning")}
    if isinstance(parts := message.get("content"), list):
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        native["content"] = "\n\n".join(part.get("text", "") for part in parts)
        native["images"] = [url.partition(",")[2] for url in urls]
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.decode(call["function"]["arguments"])
    return native
