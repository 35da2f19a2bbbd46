"""What the one `thinking` setting means to each family of models."""

from typing import Any, get_args

from msgspec.structs import replace

from treadle.errors import ConfigError, unknown_name
from treadle.types.data import Data
from treadle.types.settings import Effort, Thinking

_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "max": 24576}
EFFORTS: tuple[str, ...] = get_args(Effort)
_LEVELS = ("off", "on", *EFFORTS)
_ADD_UP = ("tools", "include", "mcp_servers", "plugins")
"""The lists in which other settings put what they need."""


def thinking_level(thinking: Thinking | None) -> str | None:
    """`"off"`, `"on"`, an effort, or `None` if it is not set."""
    if isinstance(thinking, bool):
        return "on" if thinking else "off"
    if thinking is None or thinking in _LEVELS:
        return thinking
    raise ConfigError(unknown_name("thinking level", str(thinking), _LEVELS))


def nearest(effort: str) -> tuple[str, ...]:
    """All efforts: this one, those above it, and then those below."""
    rank = EFFORTS.index(effort)
    return *EFFORTS[rank:], *reversed(EFFORTS[:rank])


def merged(body: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Lay `fields` over `body`, object by object. `None` removes one, and some lists add up."""
    result = dict(body)
    for key, value in fields.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        elif key in _ADD_UP and key in result:
            result[key] = [*result[key], *(it for it in value if it not in result[key])]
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
        """What a request gains at this level of thinking."""
        if level == "off":
            return self.off
        if level == "on" or not self.effort:
            return self.on
        value: Any = level
        if self.efforts:
            value = next(self.efforts[name] for name in nearest(level) if name in self.efforts)
        for key in reversed(self.effort.split(".")):
            value = {key: value}
        return merged(self.on, value)


def _efforts(*names: str) -> dict[str, Any]:
    return {name: name for name in names}


def always(thinking: ThinkingFields) -> ThinkingFields:
    """For a model that refuses to stop thinking: `off` asks for its least effort."""
    return replace(thinking, off=replace(thinking, on={}).fields("minimal"))


def without(thinking: ThinkingFields, *lacking: str) -> ThinkingFields:
    kept = {name: value for name, value in thinking.efforts.items() if name not in lacking}
    return replace(thinking, efforts=kept)


RESPONSES = ThinkingFields(
    on={"reasoning": {"effort": "medium", "summary": "auto"}},
    off={"reasoning": {"effort": "none"}},
    effort="reasoning.effort",
)
GPT = replace(RESPONSES, efforts=_efforts("low", "medium", "high", "xhigh", "max"))
CHAT = ThinkingFields(
    on={"reasoning_effort": "medium"}, off={"reasoning_effort": "none"}, effort="reasoning_effort"
)
GROQ = replace(CHAT, efforts=_efforts("low", "medium", "high"))
MISTRAL = ThinkingFields(on={"reasoning_effort": "high"}, off={"reasoning_effort": "none"})

SWITCH = ThinkingFields(
    on={"thinking": {"type": "enabled"}}, off={"thinking": {"type": "disabled"}}
)
DEEPSEEK = replace(SWITCH, effort="reasoning_effort", efforts=_efforts("low", "high", "max"))
DOUBAO = replace(DEEPSEEK, efforts=GROQ.efforts)  # Its "minimal" means no thinking at all.
KIMI = always(replace(DEEPSEEK, on={}))
GLM = replace(DEEPSEEK, on={"thinking": {"type": "enabled", "clear_thinking": False}})
MINIMAX = replace(SWITCH, on={"thinking": {"type": "adaptive"}})

CLAUDE = replace(
    SWITCH,
    on={"thinking": {"type": "adaptive", "display": "summarized"}},
    effort="output_config.effort",
    efforts=GPT.efforts,
)
CLAUDE_BUDGET = replace(
    SWITCH,
    on={"thinking": {"type": "enabled", "budget_tokens": 8192}},
    effort="thinking.budget_tokens",
    efforts=_BUDGETS,
)

GEMINI = always(
    ThinkingFields(
        on={"generationConfig": {"thinkingConfig": {"includeThoughts": True}}},
        effort="generationConfig.thinkingConfig.thinkingLevel",
        efforts={"low": "LOW", "medium": "MEDIUM", "high": "HIGH"},
    )
)
GEMMA = always(replace(GEMINI, efforts={"minimal": "MINIMAL", "high": "HIGH"}))
GEMINI_XHIGH = replace(GEMINI, efforts=GEMINI.efforts | {"xhigh": "XHIGH"})
GEMINI_BUDGET = ThinkingFields(
    on={"generationConfig": {"thinkingConfig": {"includeThoughts": True, "thinkingBudget": -1}}},
    off={"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
    effort="generationConfig.thinkingConfig.thinkingBudget",
    efforts=_BUDGETS,
)

QWEN = ThinkingFields(
    on={"enable_thinking": True},
    off={"enable_thinking": False},
    effort="thinking_budget",
    efforts=_BUDGETS,
)
OPENROUTER = ThinkingFields(
    on={"reasoning": {"enabled": True}},
    off={"reasoning": {"enabled": False}},
    effort="reasoning.effort",
    efforts=_efforts("minimal", "low", "medium", "high", "xhigh"),
)
CHAT_TEMPLATE = ThinkingFields(
    on={"chat_template_kwargs": {"enable_thinking": True}},
    off={"chat_template_kwargs": {"enable_thinking": False}},
)
