"""Providers as data: where each one is, which key it takes, and its quirks."""

import os
import re
from typing import Any

from msgspec.structs import replace

from treadle.models.quirks import Quirks, ThinkingFields, efforts
from treadle.models.registry import Registry, Undo
from treadle.types.data import Data
from treadle.types.usage import Pricing


class Provider(Data, frozen=True):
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

    def quirks_of(self, model: str) -> Quirks:
        quirks = self.quirks
        for pattern, changes in self.model_quirks.items():
            if re.search(pattern, model, re.IGNORECASE):
                quirks = replace(quirks, **changes)
        return quirks

    def key_from_environment(self) -> str:
        keys = (os.environ.get(variable, "").strip() for variable in self.key_variables)
        return next(filter(None, keys), "")


_LOW_HIGH_MAX = efforts("low", "high", "max")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "max": 24576}
_TYPE_SWITCH = ThinkingFields(
    on={"thinking": {"type": "enabled"}}, off={"thinking": {"type": "disabled"}}
)
_TYPE_AND_EFFORT = replace(_TYPE_SWITCH, effort="reasoning_effort", efforts=_LOW_HIGH_MAX)
_ALWAYS_THINKS = replace(_TYPE_AND_EFFORT, on={}, off={"reasoning_effort": "low"})
_GLM_THINKS = {"thinking": {"type": "enabled", "clear_thinking": False}}
_GLM_SEARCH = {"type": "web_search", "web_search": {"enable": True, "search_result": True}}
_CLAUDE_BUDGET = replace(
    _TYPE_SWITCH,
    on={"thinking": {"type": "enabled", "budget_tokens": 8192}},
    effort="thinking.budget_tokens",
    efforts=_BUDGETS,
)
CLAUDE_ADAPTIVE = ThinkingFields(
    on={"thinking": {"type": "adaptive", "display": "summarized"}},
    off={"thinking": {"type": "disabled"}},
    effort="output_config.effort",
    efforts=efforts("low", "medium", "high", "xhigh", "max"),
)
_GEMINI_BUDGET = ThinkingFields(
    on={"generationConfig": {"thinkingConfig": {"includeThoughts": True, "thinkingBudget": -1}}},
    off={"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
    effort="generationConfig.thinkingConfig.thinkingBudget",
    efforts=_BUDGETS,
)
_CLAUDE_ALWAYS_THINKS = r"claude-(fable|mythos|(opus|sonnet)-(5[-.][6-9]|[6-9]))"

_OPENAI = Quirks(max_tokens_field="max_completion_tokens", structured_output="always")
_OPENAI_MODELS: dict[str, dict[str, Any]] = {
    r"^(gpt-[5-9]|o\d)": {
        "max_tokens_field": "max_completion_tokens",
        "sampling": "without_thinking",
        "thinks_by_default": True,
    },
}
_PLAIN = Quirks(structured_output="never", web_search_fields=None)
_SELF_HOSTED = Quirks(
    thinking=ThinkingFields(
        on={"chat_template_kwargs": {"enable_thinking": True}},
        off={"chat_template_kwargs": {"enable_thinking": False}},
    ),
    alternating_roles=True,
    web_search_fields=None,
)

UNLISTED = Provider(
    "",
    needs_key=False,
    model_quirks={
        **_OPENAI_MODELS,
        r"claude-": {"forced_tool": "without_thinking", "sampling": "without_thinking"},
        _CLAUDE_ALWAYS_THINKS: {"forced_tool": "never", "sampling": "never"},
        r"kimi-": {"strict_types": True},
    },
)
"""Stands for any host that is in no row. Behind a gateway, models keep their own quirks."""

# llama.cpp's server drops kept connections unannounced, which would cost a retry.
_ONE_USE = {"Connection": "close"}

_ROWS = (
    Provider(
        "anthropic",
        "https://api.anthropic.com/v1",
        ("ANTHROPIC_API_KEY",),
        protocol="anthropic",
        models="claude-",
        default_model="claude-sonnet-5-6",
        key_header="Authorization",
        headers={"anthropic-version": "2026-10-21"},
        quirks=Quirks(
            sampling="never",  # This version of the API refuses them for every model.
            forced_tool="without_thinking",
            structured_output="always",
            default_max_tokens=32000,
        ),
        model_quirks={
            r"claude-(3|\w+-4(-[015])?(-\d{8})?$)": {"thinking": _CLAUDE_BUDGET},
            r"claude-(3|\w+-4(-[01])?(-\d{8})?$)": {"structured_output": "never"},
            r"claude-3-(?!7)": {"default_max_tokens": 4096},
            r"claude-\w+-[5-9]": {"thinks_by_default": True},
            _CLAUDE_ALWAYS_THINKS: {
                "forced_tool": "never",
                "thinking": replace(CLAUDE_ADAPTIVE, off={"output_config": {"effort": "low"}}),
            },
        },
    ),
    Provider(
        "openai",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        protocol="openai-responses",
        models=r"gpt-(?!oss)|chatgpt-|o\d($|-)|ft:gpt-",
        default_model="gpt-6.2-sol",
        hosts=r"\w+\.api\.openai\.com",
        quirks=_OPENAI,
        model_quirks=_OPENAI_MODELS,
    ),
    Provider(
        "azure",
        key_variables=("AZURE_OPENAI_API_KEY",),
        protocol="openai-responses",
        hosts=r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_header="api-key",
        quirks=_OPENAI,
        model_quirks=_OPENAI_MODELS,
    ),
    Provider(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        protocol="gemini",
        models="gemini-",
        default_model="gemini-flash-latest",
        quirks=Quirks(structured_output="always"),
        model_quirks={
            r"gemini-2": {"thinking": _GEMINI_BUDGET, "structured_output": "without_tools"},
            r"gemini-2\.5-pro": {  # It cannot stop thinking.
                "thinking": replace(
                    _GEMINI_BUDGET,
                    off={"generationConfig": {"thinkingConfig": {"thinkingBudget": 128}}},
                )
            },
            r"gemma": {"native_tools": False, "structured_output": "never"},
        },
    ),
    Provider(
        "deepseek",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        models="deepseek-",
        default_model="deepseek-flash",
        quirks=replace(
            _PLAIN,
            thinking=_TYPE_AND_EFFORT,
            thinks_by_default=True,
            forced_tool="without_thinking",
            needs_reasoning=True,
            alternating_roles=True,
        ),
    ),
    Provider(
        "qwen",
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
        models="qwen|qwq-",
        default_model="qwen-plus",
        hosts=r"dashscope-(intl|us)\.aliyuncs\.com",
        quirks=replace(
            _PLAIN,
            thinking=ThinkingFields(
                on={"enable_thinking": True},
                off={"enable_thinking": False},
                effort="thinking_budget",
                efforts=_BUDGETS,
            ),
            max_tokens_field="max_completion_tokens",
            max_temperature=1.99,
            forced_tool="without_thinking",
            web_search_fields={"enable_search": True},
        ),
        model_quirks={r"qwen(3\.[5-9]|[4-9])|qwq|thinking": {"thinks_by_default": True}},
    ),
    Provider(
        "openrouter",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        models=r"[\w.-]+/[\w.:-]+$",
        default_model="anthropic/claude-sonnet-5.6",
        quirks=replace(
            _PLAIN,
            thinking=ThinkingFields(
                on={"reasoning": {"enabled": True}},
                off={"reasoning": {"enabled": False}},
                effort="reasoning.effort",
                efforts=efforts("minimal", "low", "medium", "high", "xhigh"),
            ),
            web_search_fields={"plugins": [{"id": "web"}]},
            reports_cost=True,
        ),
        model_quirks={
            r"^openai/": {"structured_output": "always"},
            r"^(anthropic|qwen)/": {"cache_marks": True, "forced_tool": "without_thinking"},
            r"^moonshotai/": {"strict_types": True},
            _CLAUDE_ALWAYS_THINKS: {"forced_tool": "never"},
        },
    ),
    Provider(
        "kimi",
        "https://api.moonshot.ai/v1",
        ("MOONSHOT_API_KEY",),
        models="kimi-|moonshot-",
        default_model="kimi-k3.2-flash",
        hosts=r"api\.moonshot\.cn",
        quirks=replace(
            _PLAIN,
            thinking=_ALWAYS_THINKS,
            max_tokens_field="max_completion_tokens",
            sampling="never",
            forced_tool="never",
            needs_reasoning=True,
            strict_types=True,
            call_id_pattern=r"functions\.[\w-]+:\d+",
            call_id_format="functions.{name}:{number}",
        ),
        model_quirks={"kimi-k2": {"thinking": _TYPE_SWITCH}},
    ),
    Provider(
        "minimax",
        "https://api.minimax.io/v1",
        ("MINIMAX_API_KEY",),
        models="minimax-",
        default_model="MiniMax-M4",
        hosts=r"api\.minimaxi\.com",
        quirks=replace(
            _PLAIN,
            thinking=replace(_TYPE_SWITCH, on={"thinking": {"type": "adaptive"}}),
            fields={"reasoning_split": True},
            max_tokens_field="max_completion_tokens",
            forced_tool="never",
            alternating_roles=True,
        ),
        model_quirks={"minimax-m[12]": {"thinking": ThinkingFields(), "max_temperature": 1.0}},
    ),
    Provider(
        "glm",
        "https://api.z.ai/api/paas/v4",
        ("ZAI_API_KEY", "ZHIPUAI_API_KEY"),
        models="glm-",
        default_model="glm-5.4",
        hosts=r"open\.bigmodel\.cn",
        quirks=replace(
            _PLAIN,
            thinking=replace(_ALWAYS_THINKS, on=_GLM_THINKS),
            max_temperature=1.0,
            forced_tool="never",
            # Without tool_stream, long arguments arrive whole, after minutes of silence.
            stream_fields={"stream_options": {"include_usage": True}, "tool_stream": True},
            web_search_fields={"tools": [_GLM_SEARCH]},
        ),
        model_quirks={
            r"glm-(4|5(\.[0-2])?($|-))": {"thinking": replace(_TYPE_SWITCH, on=_GLM_THINKS)}
        },
    ),
    Provider(
        "doubao",
        "https://ark.cn-beijing.volces.com/api/v3",
        ("ARK_API_KEY",),
        models="doubao-|ep-",
        default_model="doubao-seed-2-1-pro-260915",
        quirks=replace(
            _PLAIN,
            thinking=replace(_TYPE_AND_EFFORT, efforts=efforts("low", "medium", "high")),
            max_tokens_field="max_completion_tokens",
        ),
    ),
    Provider(
        "groq",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        default_model="openai/gpt-oss-120b",
        quirks=replace(_PLAIN, max_tokens_field="max_completion_tokens"),
        model_quirks={
            "gpt-oss": {"web_search_fields": {"tools": [{"type": "browser_search"}]}},
            "compound": {"web_search_fields": {}},  # It searches unasked.
        },
    ),
    Provider(
        "mistral",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        models="(mi|magi|mini|code|dev)stral-|pixtral-",
        default_model="mistral-medium-latest",
        quirks=Quirks(
            thinking=ThinkingFields(
                on={"reasoning_effort": "high"}, off={"reasoning_effort": "none"}
            ),
            seed_field="random_seed",
            stream_fields={},
            web_search_fields=None,
            alternating_roles=True,
            user_after_tool=False,
            call_id_pattern="[A-Za-z0-9]{9}",
        ),
    ),
    Provider(
        "xai",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        protocol="openai-responses",
        models="grok-",
        default_model="grok-4.7",
        quirks=Quirks(structured_output="always", reports_cost=True),
    ),
    Provider(
        "ollama",
        "http://localhost:11434/v1",
        ("OLLAMA_API_KEY",),
        hosts=r"127\.0\.0\.1:11434|ollama\.com",
        needs_key=False,
        quirks=Quirks(forced_tool="never", web_search_fields=None),
    ),
    Provider(
        "llamacpp",
        "http://localhost:8080/v1",
        ("LLAMA_API_KEY",),
        needs_key=False,
        headers=_ONE_USE,
        quirks=replace(_SELF_HOSTED, forced_tool="never"),  # It ignores a named tool_choice.
    ),
    Provider(
        "vllm", "http://localhost:8000/v1", ("VLLM_API_KEY",), needs_key=False, quirks=_SELF_HOSTED
    ),
    Provider(
        "local",
        needs_key=False,
        headers=_ONE_USE,
        pricing=Pricing(0, 0),
        quirks=replace(_SELF_HOSTED, native_tools=False, forced_tool="never"),
    ),
)

PROVIDERS = Registry({row.name: row for row in _ROWS})
_ALIASES = {
    "azure-openai": "azure",
    "dashscope": "qwen",
    "google": "gemini",
    "llama.cpp": "llamacpp",
    "moonshot": "kimi",
    "zai": "glm",
}


def register_provider(provider: Provider) -> Undo:
    """Add a row, or replace the one of that name."""
    return PROVIDERS.register(provider.name.lower(), provider)


def provider_named(name: str) -> Provider | None:
    name = name.lower()
    return PROVIDERS.current.get(name) or PROVIDERS.current.get(_ALIASES.get(name, ""))
