"""What a provider's error means: its message, its kind, and whether to try again."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from treadle.errors import ContextOverflow, MediaRefused, ModelError

MAX_MESSAGE = 2000

_OVERFLOW = "|".join(
    (
        r"context_length_exceeded|exceeds? the context window",  # OpenAI
        r"prompt is too long|exceed context limit|request_too_large",  # Anthropic
        r"input token count.{0,80}(exceeds the maximum|only supports up to)",  # Gemini
        r"request payload size exceeds",  # Gemini, in bytes
        r"maximum context length|maximum allowed input length",  # OpenRouter, DeepSeek, vLLM
        r"range of input length should be",  # Qwen
        r"exceeded model token limit",  # Kimi
        r"context window exceeds limit",  # MiniMax
        r"^1261 |prompt exceeds max length|context_window_exceeded",  # GLM
        r"exceeds? max message tokens",  # Doubao
        r"exceeds the available context size|exceed_context_size",  # llama.cpp
        r"prompt too long",  # Ollama
        r"maximum prompt length is",  # xAI
        r"reduce the length of the messages",  # Groq
        r"too_many_prompt_tokens",  # Perplexity
        r"input is too long",  # Bedrock
        r"max_prompt_tokens_exceeded",  # Copilot
        r"context length of only",  # LM Studio
        r"exceed\w* .{0,40}context (length|window|size)|context (length|window|size) .{0,20}exceed",
        r"(longer|greater) than the (context|model's context|maximum model) length",
    )
)
_RATE_LIMIT = r"rate.?limit|too many requests|per min|throttl"
_QWEN_RATE_LIMIT = "#token-limit"  # Its code is OpenAI's for having no credit.
_NO_CREDIT = (
    r"insufficient_quota|exceeded_current_quota|insufficient.balance|credit balance|^(1113|1008) "
    r"|spend(ing)?.limit|billing_(hard_limit|not_active|error)"
)
_MEDIA = (
    r"(?<![a-z])(image|pdf|vision)|multi.?modal|media.?type|mime.?type|file_data|inline_?data"
    r"|variant `file`|content(\[\]\.| )type|invalid_file|document has no pages"
    r"|(document|video|audio) content block|support documents|\d documents|s3uri"  # Bedrock
    r"|unable to download|while downloading|cannot fetch content"  # A URL in history has expired.
    r"|input_audio|audio input|file.?id|\bfile\b.{0,60}not found"
)
# Media that are blamed leave the history, and a tool's or a model's name may hold those words.
_NOT_MEDIA = (
    r"invalid schema|tools[.\[]\d|model_not_found|model.{0,80}(does not exist|not found)"
    r"|image_generation|response modalities"
)
TOO_MANY_IMAGES = r"(?i)many.image|image count|number of images|\d image(s|\(s\))"
"""A `MediaRefused` that blames no one image."""
_PERMANENT = (
    r"invalid|authentication|permission|not_found|policy|content_filter|data_(inspection|residency)"
    r"|^(1004|1026|1027|2013|2049) "
)


def failure(
    body: bytes | str | dict[str, Any], status: int = 200, headers: Mapping[str, str] | None = None
) -> ModelError:
    """The error for a response, or for an event of a stream, that reports one."""
    headers = headers or {}
    fields = _fields(body)
    message = _message(fields)
    codes = [fields.get(key) for key in ("code", "status_code", "type", "status")]
    words = " ".join([*(str(code) for code in codes if code), message]).lower()
    # Under HTTP 200, the body may say what the status would have been.
    stated = (int(str(code)) for code in codes if re.fullmatch(r"[45]\d\d", str(code)))
    meant = status if status != 200 else next(stated, None)

    if meant != 429 and not re.search(_RATE_LIMIT, words):
        if meant == 413 or re.search(_OVERFLOW, words):
            is_image = re.search(r"image.{0,40}(exceeds|too large)", words) and "token" not in words
            return (MediaRefused if is_image else ContextOverflow)(message, status=status)
        is_media = re.search(_MEDIA, words) and not re.search(_NOT_MEDIA, words)
        is_gone = meant == 403 and "access the file" in words  # Gemini keeps uploads for two days.
        if is_gone or (is_media and meant in (None, 400, 404, 415, 422, 500)):
            return MediaRefused(message, status=status)
    if re.search(_NO_CREDIT, words) and _QWEN_RATE_LIMIT not in words:
        retryable = False
    elif headers.get("x-should-retry") in ("true", "false"):
        retryable = headers["x-should-retry"] == "true"
    elif "tool_use_failed" in words:  # Groq refuses its own model's call; another may be right.
        retryable = True
    elif meant:
        retryable = meant in (408, 409, 429) or meant >= 500
    else:
        retryable = not re.search(_PERMANENT, words)
    wait = _retry_after(headers, fields, words)
    return ModelError(message, status=status, retryable=retryable, retry_after=wait)


def unreadable(error: Exception) -> ModelError:
    return ModelError(f"The reply is cut off or not in this protocol: {error}", retryable=True)


def _fields(body: Any) -> dict[str, Any]:
    """The innermost object that describes the error."""
    if isinstance(body, bytes):
        body = body.decode(errors="replace")
    if isinstance(body, str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            return {"message": _page_text(body) if body.lstrip().startswith("<") else body}
    if isinstance(body, list) and body:  # Google wraps some errors in a list.
        body = body[0]
    if not isinstance(body, dict):
        return {"message": str(body)}
    for key in ("error", "base_resp", "detail"):
        if isinstance(body.get(key), dict):
            return _fields(body[key])
    return body


def _message(fields: dict[str, Any]) -> str:
    found = map(fields.get, ("message", "Message", "error", "detail", "status_msg", "msg"))
    message = next(filter(None, found), "" if "message" in fields else fields)
    text = message if isinstance(message, str) else json.dumps(message)
    metadata = fields.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter relays the real error.
        text = f"{text}: {_message(_fields(metadata['raw']))}"
    text = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text[:MAX_MESSAGE])
    return text.strip() or "The server gave no reason."


def _page_text(page: str) -> str:
    from html import unescape

    text = re.sub(r"(?is)<(script|style)\b.*?(</\1>|\Z)|<[^>]*(>|\Z)", " ", page)
    return " ".join(unescape(text).split())


def _retry_after(headers: Mapping[str, str], fields: dict[str, Any], words: str) -> float | None:
    from email.utils import parsedate_to_datetime

    asked = [(headers.get("retry-after-ms"), 0.001), (headers.get("retry-after"), 1.0)]
    if isinstance(details := fields.get("details"), list):  # Gemini
        asked += [(detail.get("retryDelay"), 1.0) for detail in details if isinstance(detail, dict)]
    if said := re.search(r"try again in ([\d.]+)(m?)s\b", words):  # OpenAI, inside a stream
        asked.append((said[1], 0.001 if said[2] else 1.0))
    for value, unit in asked:
        if number := re.fullmatch(r"(\d+(\.\d*)?)s?", str(value).strip()):
            return float(number[1]) * unit
    try:
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    except (KeyError, ValueError):
        return None
