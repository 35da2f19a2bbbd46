"""The options that say where a model is, how to sign in to it, and how long to wait for it."""

import os
from typing import Annotated, TypedDict

from msgspec import Meta

from treadle.models.http.auth import Auth, KeyFunction
from treadle.types.reply import Pricing


class EndpointOptions(TypedDict, total=False):
    provider: str | None
    protocol: str | None
    base_url: str | None
    api_key: str | KeyFunction | None
    # A key that is put here by mistake would be shown as the name of an unset variable.
    api_key_env: Annotated[str, Meta(pattern=r"^[A-Za-z_]\w*$")] | None
    auth: Auth | None
    headers: dict[str, str] | None
    mcp_tokens: dict[str, str] | None
    context_window: Annotated[int, Meta(gt=0)] | None
    stream: bool
    stall_timeout: Annotated[float, Meta(gt=0)]
    max_reply_bytes: Annotated[int, Meta(gt=0)]
    pricing: Pricing | None
    proxy: str | None
    ca_file: str | os.PathLike[str] | None
