"""What a row of the table of providers can say."""

import os
import re
from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from treadle.models.providers.thinking import ThinkingFields
from treadle.types.data import Data
from treadle.types.reply import Pricing


class Quirks(Data, frozen=True, kw_only=True):
    """How a provider, or one of its models, departs from its protocol."""

    thinking: ThinkingFields | None = None
    """In place of the protocol's own. It holds on the provider's usual protocol only."""
    thinking_levels: dict[str, str | None] = {}  # noqa: RUF012
    """Levels that the model lacks, and what is sent for each. `None` sends nothing."""
    fields: dict[str, Any] = {}  # noqa: RUF012
    """Added to every body, on the provider's usual protocol."""
    sampling: Literal["always", "without_thinking", "never"] = "always"
    """When `temperature` and `top_p` are accepted."""
    max_temperature: float | None = None
    forced_tool: Literal["always", "without_thinking", "never"] = "always"
    """When a tool can be forced. Otherwise the model is asked in words."""
    thinks_by_default: bool = False
    structured_output: Literal["always", "without_tools", "never"] = "without_tools"
    """When a reply can be held to a schema. Otherwise the model is asked in words."""
    native_tools: bool = True
    alternating_roles: bool = False
    """Neighbouring messages of one role must be merged."""
    call_id_pattern: str = r"[A-Za-z0-9_-]{1,40}"
    call_id_format: str = "c{number:08}"
    """For a call whose own id is taken or does not match the pattern."""
    strict_types: bool = False
    """In a tool's schema, each part must state its type, and not beside `anyOf` or `$ref`."""
    strict_tools: int = 0
    """How many tools can have their arguments held to their schemas."""
    plain_properties: bool = False
    """A property's name may have only ASCII letters, digits, dots, hyphens and underscores."""
    eager_input: bool = False
    """A long argument streams only if its tool asks for that."""
    reports_cost: bool = False
    """A reply's usage says what was charged for it."""
    bound_state: bool = False
    """Any signature holds only while all that came before it is unchanged."""
    search_steps: bool = True
    """Gemini searches beside functions only if its steps are in the history."""
    default_max_tokens: int = 8192
    """For a protocol that requires a cap."""

    # These concern OpenAI Responses only.
    encrypted_reasoning: bool = True
    """The model can be asked to include it. Models that do not reason refuse."""
    search_sources: bool = True
    """A web search can be asked to include its sources."""
    developer_message: bool = False
    """The system text opens the input. From GPT-6.2, `instructions` are read after
    the input, and so are never cached."""

    # These concern OpenAI Chat, and some of them Converse.
    max_tokens_field: str = "max_tokens"
    seed_field: str = "seed"
    stream_fields: dict[str, Any] = field(
        default_factory=lambda: {"stream_options": {"include_usage": True}}
    )
    web_search_fields: dict[str, Any] | None = field(
        default_factory=lambda: {"web_search_options": {}}
    )
    """`None` where the provider cannot search."""
    cache_marks: bool = False
    """Nothing is cached unless content is marked with `cache_control`."""
    cache_key: bool = False
    """The cache is hit reliably only with a `prompt_cache_key`."""
    document_urls: bool = False
    """A file goes in a `document_url` part."""
    needs_reasoning: bool = False
    """Assistant messages need `reasoning_content`, even those that another model wrote."""
    signed_calls: bool = False
    """A message's first call needs Gemini's thought signature, or the value that waives it."""
    user_after_tool: bool = True
    """A user message may come straight after a tool's result."""


class Provider(Data, frozen=True):
    """Where a provider is, which key it takes, and which protocol it speaks."""

    name: str
    base_url: str = ""
    key_variables: tuple[str, ...] = ()
    """The first that is set gives the key."""
    protocol: str = "openai-chat"
    models: str = ""
    """A pattern for the start of the model names that select this provider."""
    default_model: str = ""
    """Used when no model is named and this provider's key is set."""
    hosts: str = ""
    """A pattern for its hosts besides that of `base_url`."""
    url_variable: str = ""
    """Holds the address, where each customer has their own."""
    key_header: str = ""
    """In place of the protocol's own. `Authorization` gets `Bearer`."""
    needs_key: bool = True
    headers: dict[str, str] = {}  # noqa: RUF012
    pricing: Pricing | None = None
    quirks: Quirks = Quirks()
    model_quirks: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """Changes to `quirks`, in order, for the models whose names hold each pattern."""
    default_path: str = ""
    """Completes an address that has no path."""
    chat_urls: str = ""
    """A pattern for the addresses at which the provider speaks OpenAI Chat instead."""
    claude_protocol: str = ""
    """What the provider speaks for Claude, if that is not its usual protocol."""
    needs_model: bool = True
    """Without this, a `Model` may name the provider alone, and its endpoint chooses."""
    endpoint: str = "treadle.models.http.endpoint:Endpoint"
    """The class that sends the provider's requests. It is imported when first used."""

    def quirks_of(self, model: str) -> Quirks:
        """Its quirks, with the changes that apply to this model."""
        quirks = self.quirks
        for pattern, changes in self.model_quirks.items():
            if re.search(pattern, model, re.IGNORECASE):
                quirks = replace(quirks, **changes)
        return quirks

    def key_from_environment(self) -> str:
        """The value of the first of its key variables that is set, or `""`."""
        keys = (os.environ.get(variable, "").strip() for variable in self.key_variables)
        return next(filter(None, keys), "")
