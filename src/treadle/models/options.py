"""The options of a `Model`, other than the settings that it sends with each request."""

from typing import Annotated, Any

from msgspec import Meta

from treadle.types.data import Data
from treadle.types.usage import Pricing


class Options(Data, frozen=True, kw_only=True):
    provider: str | None = None
    protocol: str | None = None
    base_url: str | None = None
    api_key: str | None = None
    api_key_env: Annotated[str, Meta(pattern=r"^[A-Za-z_]\w*$")] | None = None
    """A key that is put here by mistake would be shown as the name of an unset variable."""
    headers: dict[str, str] | None = None
    context_window: Annotated[int, Meta(gt=0)] | None = None
    stream: bool = True
    max_retries: Annotated[int, Meta(ge=0)] = 3
    stall_timeout: Annotated[float, Meta(gt=0)] = 300
    max_reply_bytes: Annotated[int, Meta(gt=0)] = 128 << 20
    strategy: Any = "auto"
    native_tools: bool | None = None
    pricing: Pricing | None = None
    fallbacks: Any = ()
    proxy: str | None = None
    ca_file: str | None = None

    def __repr__(self) -> str:
        return "Options(...)"  # Keys, headers and proxies hold secrets.
