"""Ollama drops what does not fit its window, often of 4,096 tokens, and does not say so."""

from typing import Any

import aiohttp

from treadle.errors import ContextOverflow, ModelError
from treadle.models.arguments import to_json
from treadle.models.http.endpoint import Endpoint
from treadle.models.http.pool import current_pool
from treadle.models.providers.target import host_of
from treadle.models.request import Attempt, Request
from treadle.types.messages import Text, ToolCall, ToolResult

_CHARACTERS_A_TOKEN = 5  # Generous: what is refused would all but surely have been cut.


class OllamaEndpoint(Endpoint):
    """Learns the window, so that compaction can keep within it, and refuses what is far past it."""

    _asked = False

    async def begin(self, request: Request, native: Request) -> Attempt:
        attempt = await super().begin(request, native)
        is_hosted = host_of(self.target.base_url) == "ollama.com"  # That host cuts nothing.
        if not (self._asked or self.options.get("context_window") or is_hosted):
            await self._ask_window()
        window = self.options.get("context_window") or self.context_window
        if window and _characters(request) > window * _CHARACTERS_A_TOKEN:
            raise ContextOverflow(
                f"Ollama would cut this request: its maximum context length is {window} tokens. "
                "Start it with a larger OLLAMA_CONTEXT_LENGTH, or set the model's num_ctx."
            )
        return attempt

    async def _ask_window(self) -> None:
        try:  # With no prompt, `generate` only loads the model.
            await self._call("POST", "generate", to_json({"model": self.target.model}))
            loaded = await self._call("GET", "ps")
        except aiohttp.ClientResponseError as error:
            self._asked = error.status != 404  # The model may yet be pulled.
        except (aiohttp.ClientError, ModelError, TimeoutError, ValueError):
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
            raise_for_status=True,
            proxy=route.proxy or pool.proxy_for(route.url),
            ssl=route.tls,
            timeout=aiohttp.ClientTimeout(total=route.stall_timeout, sock_connect=30),
        ) as response:
            return await response.json()


def _characters(request: Request) -> int:
    parts = [part for message in request.messages for part in message.parts]
    texts = [part.text for part in parts if isinstance(part, Text | ToolResult)]
    arguments = [part.arguments for part in parts if type(part) is ToolCall]
    return len(request.system) + sum(map(len, texts)) + len(to_json([request.tools, arguments]))
