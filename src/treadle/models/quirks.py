"""How a provider, or one of its models, departs from its protocol."""

from typing import Any, Literal, get_args

from msgspec import field

from treadle.errors import ConfigError, unknown_name
from treadle.types.data import Data
from treadle.types.settings import Effort, Thinking

EFFORTS: tuple[str, ...] = get_args(Effort)
_LEVELS = ("off", "on", *EFFORTS)


def thinking_level(thinking: Thinking | None) -> str | None:
    """`"off"`, `"on"`, an effort, or `None` if it is not set."""
    if isinstance(thinking, bool):
        return "on" if thinking else "off"
    if thinking is None or thinking in _LEVELS:
        return thinking
    raise ConfigError(unknown_name("thinking level", str(thinking), _LEVELS))


def merged(body: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Lay `fields` over `body`, object by object. `None` removes a field, and `tools` add up."""
    result = dict(body)
    for key, value in fields.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        elif key == "tools" and key in result:
            result[key] = [*result[key], *value]
        else:
            result[key] = value
    return result


class ThinkingFields(Data, frozen=True, kw_only=True):
    """What the one `thinking` setting adds to a request's body."""

    on: dict[str, Any] = {}  # noqa: RUF012
    off: dict[str, Any] = {}  # noqa: RUF012
    effort: str = ""
    """The dotted path of the field that takes an effort, which is sent along with `on`."""
    efforts: dict[str, Any] = {}  # noqa: RUF012
    """The efforts that exist, and their values. Any other becomes the next one up."""

    def fields(self, level: str) -> dict[str, Any]:
        if level == "off":
            return self.off
        if level == "on" or not self.effort:
            return self.on
        value: Any = level
        if self.efforts:
            rank = EFFORTS.index(level)
            nearest = (*EFFORTS[rank:], *reversed(EFFORTS[:rank]))
            value = next(self.efforts[name] for name in nearest if name in self.efforts)
        for key in reversed(self.effort.split(".")):
            value = {key: value}
        return merged(self.on, value)


class Quirks(Data, frozen=True, kw_only=True):
    thinking: ThinkingFields | None = None
    """In place of the protocol's own. It holds on the provider's usual protocol only."""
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
    reports_cost: bool = False
    """A reply's usage says what was charged for it."""
    default_max_tokens: int = 8192
    """For a protocol that requires a cap."""
    developer_message: bool = False
    """On Responses, the system text opens the input. From GPT-6.2, `instructions` are read after
    the input, and so are never cached."""

    # These concern OpenAI Chat only.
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
    needs_reasoning: bool = False
    """Assistant messages need `reasoning_content`, even those that another model wrote."""
    user_after_tool: bool = True
    """A user message may come straight after a tool's result."""
