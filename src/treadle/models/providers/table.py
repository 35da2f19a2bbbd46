"""Providers as data: where each one is, which key it takes, and its quirks."""

from typing import Any

from msgspec.structs import replace

from treadle.models.providers import thinking
from treadle.models.providers.row import Provider, Quirks
from treadle.models.providers.thinking import ThinkingFields, always, without
from treadle.models.registry import Registry, Undo
from treadle.types.reply import Pricing

_Changes = dict[str, dict[str, Any]]

_CLAUDE_UNFORCED = r"claude-(fable|mythos|(opus|sonnet)-(5[-.][5-9]|[6-9]))"
_CLAUDE_ALWAYS_THINKS = r"claude-(fable|mythos|opus-5[-.]5|(opus|sonnet)-(5[-.][6-9]|[6-9]))"
_GPT_ALWAYS_THINKS = r"gpt-(6-astra|6\.1-sol|6\.[2-9]|[7-9])"
_ROUTE_ALWAYS_THINKS = (
    r"claude-sonnet-5\.5|gemini-(2\.5-pro|3\.[5-9]|[4-9])|gpt-oss|^openai/o\d|glm-5\.[3-9]"
    r"|qwen3\.8-max"
)
_GPT_REASONING: _Changes = {
    "gpt-4": {"encrypted_reasoning": False},
    r"^(gpt-[5-9]|o\d)": {
        "max_tokens_field": "max_completion_tokens",
        "sampling": "without_thinking",
        "thinks_by_default": True,
    },
    r"^gpt-5\.[1-4]($|-(mini|nano|\d))": {"thinks_by_default": False},
    _GPT_ALWAYS_THINKS: {"sampling": "never"},
    r"gpt-(6\.[2-9]|[7-9])": {"developer_message": True},
}
_GPT_MODELS: _Changes = {
    **_GPT_REASONING,
    r"^gpt-4": {"thinking": replace(thinking.RESPONSES, off={})},
    r"^gpt-5\.[1-5]": {"thinking": without(thinking.GPT, "max")},
    r"^gpt-5\.1(?!-codex-max)": {"thinking": without(thinking.GPT, "xhigh", "max")},
    r"^gpt-5\.[2-5]-pro": {"thinking": always(without(thinking.GPT, "low", "max"))},
    r"^gpt-(5\.[6-9]|6)": {"thinking": thinking.GPT},
    f"^{_GPT_ALWAYS_THINKS}": {"thinking": always(thinking.GPT)},
    r"^(o\d|gpt-5($|-))": {
        "thinking": always(without(thinking.GPT, "xhigh", "max")),
        "sampling": "never",
    },
    r"^gpt-5-pro": {"thinking_levels": dict.fromkeys(("off", "on", *thinking.EFFORTS), "high")},
}
_HOLD_TO_SCHEMAS = r"qwen3|gemma-3-(12|27)b|mistral-large-3|minimax-m2|nemotron-nano|glm-|kimi-"
_VERTEX_PATH = "/{version}/projects/{project}/locations/{location}"
_GLM_SEARCH = {"type": "web_search", "web_search": {"enable": True, "search_result": True}}

_OPENAI = Quirks(
    max_tokens_field="max_completion_tokens",
    structured_output="always",
    developer_message=True,
    strict_tools=128,
)
_PLAIN = Quirks(structured_output="never", web_search_fields=None)
_SELF_HOSTED = Quirks(
    thinking=thinking.CHAT_TEMPLATE, alternating_roles=True, web_search_fields=None
)

UNLISTED = Provider(
    "",
    needs_key=False,
    model_quirks={
        **_GPT_REASONING,
        r"claude-": {"forced_tool": "without_thinking", "sampling": "without_thinking"},
        r"claude-([a-z]+-(4[-.][7-9]|[5-9])|mythos)": {"sampling": "never"},
        _CLAUDE_UNFORCED: {"forced_tool": "never"},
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
            strict_tools=20,
            plain_properties=True,
            eager_input=True,
        ),
        model_quirks={
            r"claude-(3|[a-z]+-4(?![-.][6-9]))": {"thinking": thinking.CLAUDE_BUDGET},
            r"claude-(3|[a-z]+-4(?![-.][5-9]))": {"strict_tools": 0},
            r"claude-[a-z]+-4[-.]6": {"thinking": without(thinking.CLAUDE, "xhigh")},
            r"claude-[a-z]+-[5-9]": {"thinks_by_default": True},
            r"claude-sonnet-5[-.]5": {
                "thinking": replace(thinking.CLAUDE, off={"thinking": {"type": "between_tools"}})
            },
            _CLAUDE_ALWAYS_THINKS: {"thinking": always(thinking.CLAUDE)},
            _CLAUDE_UNFORCED: {"forced_tool": "never"},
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
        model_quirks=_GPT_MODELS,
    ),
    Provider(
        "azure",
        key_variables=("AZURE_OPENAI_API_KEY",),
        protocol="openai-responses",
        hosts=r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        url_variable="AZURE_OPENAI_ENDPOINT",
        default_path="/openai/v1",
        chat_urls="/deployments/",
        claude_protocol="anthropic",
        key_header="api-key",
        endpoint="treadle.models.http.clouds:AzureEndpoint",
        quirks=replace(_OPENAI, default_max_tokens=32000),
        model_quirks=_GPT_MODELS,
    ),
    Provider(
        "bedrock",
        "https://bedrock-runtime.{region}.amazonaws.com",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        protocol="bedrock-converse",
        url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        endpoint="treadle.models.http.clouds:BedrockEndpoint",
        quirks=Quirks(
            max_temperature=1.0,
            forced_tool="never",
            structured_output="never",
            default_max_tokens=0,
            user_after_tool=False,
        ),
        model_quirks={
            r"claude-|\.nova-": {"forced_tool": "always", "user_after_tool": True},
            r"claude-(3-7|[a-z])|\.nova-": {"cache_marks": True},
            r"claude-(3-7|[a-z])": {"default_max_tokens": 32000},
            r"claude-[a-z]+-4-[56]": {"structured_output": "always"},
            _HOLD_TO_SCHEMAS: {"structured_output": "without_tools"},
            r"gpt-oss": {"thinking": always(thinking.GROQ)},
            r"qwen3": {"thinking": ThinkingFields(on={"reasoning_config": "high"})},
        },
    ),
    Provider(
        "vertex",
        f"https://{{host}}.googleapis.com{_VERTEX_PATH}",
        protocol="gemini",
        claude_protocol="vertex-anthropic",
        default_path=_VERTEX_PATH,
        endpoint="treadle.models.http.clouds:VertexEndpoint",
        quirks=Quirks(structured_output="always", search_steps=False, default_max_tokens=32000),
        model_quirks={
            "gemini-2": {"structured_output": "without_tools"},
            "claude-": {"structured_output": "never"},  # An organisation's policy must allow it.
        },
    ),
    Provider(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        protocol="gemini",
        models="gemini-",
        default_model="gemini-flash-latest",
        chat_urls="beta/openai",
        quirks=Quirks(structured_output="always", signed_calls=True),
        model_quirks={
            r"gemini-2": {"thinking": thinking.GEMINI_BUDGET, "structured_output": "without_tools"},
            r"gemini-2\.5-(pro|flash$)": {"thinking": always(thinking.GEMINI_BUDGET)},
            r"hydrogen|helium|neon": {"thinking": thinking.GEMINI_XHIGH},
            r"gemma": {"native_tools": False, "structured_output": "never"},
            r"gemma-4": {"thinking": thinking.GEMMA},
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
            thinking=thinking.DEEPSEEK,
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
            thinking=thinking.QWEN,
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
            thinking=thinking.OPENROUTER,
            web_search_fields={"plugins": [{"id": "web"}]},
            reports_cost=True,
        ),
        model_quirks={
            "gpt-4": {"encrypted_reasoning": False},
            r"^openai/": {"structured_output": "always"},
            r"^(anthropic|qwen)/": {"cache_marks": True, "forced_tool": "without_thinking"},
            r"^moonshotai/": {"strict_types": True},
            _CLAUDE_UNFORCED: {"forced_tool": "never"},
            f"{_CLAUDE_ALWAYS_THINKS}|{_GPT_ALWAYS_THINKS}|{_ROUTE_ALWAYS_THINKS}": {
                "thinking": replace(thinking.OPENROUTER, off={"reasoning": {"effort": "low"}})
            },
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
            thinking=thinking.KIMI,
            max_tokens_field="max_completion_tokens",
            sampling="never",
            forced_tool="never",
            needs_reasoning=True,
            strict_types=True,
            call_id_pattern=r"functions\.[\w-]+:\d+",
            call_id_format="functions.{name}:{number}",
        ),
        model_quirks={
            "kimi-k2": {"thinking": thinking.SWITCH},
            r"kimi-k2\.7": {"thinking": ThinkingFields()},
        },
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
            thinking=thinking.MINIMAX,
            fields={"reasoning_split": True},
            max_tokens_field="max_completion_tokens",
            forced_tool="never",
            alternating_roles=True,
        ),
        model_quirks={
            "minimax-m[12]": {"thinking": ThinkingFields(), "max_temperature": 1.0},
            r"m3\.1-flash": {"thinking": replace(thinking.MINIMAX, off={})},
        },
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
            thinking=always(thinking.GLM),
            max_temperature=1.0,
            forced_tool="never",
            # Without tool_stream, long arguments arrive whole, after minutes of silence.
            stream_fields={"stream_options": {"include_usage": True}, "tool_stream": True},
            web_search_fields={"tools": [_GLM_SEARCH]},
        ),
        model_quirks={
            r"glm-(4|5(\.[01])?($|-))": {"thinking": replace(thinking.GLM, effort="")},
            r"glm-5\.2": {"thinking": thinking.GLM},
        },
    ),
    Provider(
        "doubao",
        "https://ark.cn-beijing.volces.com/api/v3",
        ("ARK_API_KEY",),
        models="doubao-|ep-",
        default_model="doubao-seed-2-1-pro-260915",
        quirks=replace(_PLAIN, thinking=thinking.DOUBAO, max_tokens_field="max_completion_tokens"),
    ),
    Provider(
        "groq",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        default_model="openai/gpt-oss-120b",
        quirks=replace(_PLAIN, thinking=thinking.GROQ, max_tokens_field="max_completion_tokens"),
        model_quirks={
            "gpt-oss": {
                "thinking": always(thinking.GROQ),
                "web_search_fields": {"tools": [{"type": "browser_search"}]},
            },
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
            thinking=thinking.MISTRAL,
            seed_field="random_seed",
            stream_fields={},
            web_search_fields=None,
            alternating_roles=True,
            user_after_tool=False,
            call_id_pattern="[A-Za-z0-9]{9}",
            cache_key=True,
            document_urls=True,
        ),
        model_quirks={"mistral-large": {"thinking_levels": {"off": None}}},
    ),
    Provider(
        "xai",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        protocol="openai-responses",
        models="grok-",
        default_model="grok-4.7",
        quirks=Quirks(structured_output="always", reports_cost=True, search_sources=False),
        model_quirks={
            r"grok-(4\.[56]|build)": {"thinking": always(without(thinking.GPT, "xhigh", "max"))},
            r"grok-(4\.[7-9]|[5-9])": {"thinking": always(without(thinking.GPT, "max"))},
        },
    ),
    Provider(
        "ollama",
        "http://localhost:11434/v1",
        ("OLLAMA_API_KEY",),
        hosts=r"127\.0\.0\.1:11434|ollama\.com",
        needs_key=False,
        endpoint="treadle.models.http.ollama:OllamaEndpoint",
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
        needs_model=False,
        endpoint="treadle.models.local.server:LocalEndpoint",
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
