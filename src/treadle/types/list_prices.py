"""List prices and context windows, from the data that ships with genai-prices."""

from datetime import datetime
from functools import lru_cache

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, Provider

from treadle.types.reply import Usage

_LISTED_AS = {"gemini": "google", "kimi": "moonshotai", "glm": "zai", "xai": "x-ai"}
_LISTED_AS |= {"bedrock": "aws", "vertex": "google"}


@lru_cache(maxsize=1024)
def _find(model_id: str, provider: str) -> tuple[Provider, ModelInfo] | None:
    """With no provider, as behind a gateway, the model's name says whose list applies."""
    snapshot = get_snapshot()
    listed = _LISTED_AS.get(provider, provider)
    row = next((row for row in snapshot.providers if row.id == listed), None)
    if provider and row is None:
        return None
    try:
        return snapshot.find_provider_model(model_id, row, None, None)
    except LookupError:
        return None


def is_listed(model_id: str, provider: str) -> bool:
    return list_cost(Usage(1, 1), model_id, provider) is not None


def list_window(model_id: str, provider: str) -> int | None:
    found = _find(model_id, provider)
    return found[1].context_window if found else None


def list_cost(
    usage: Usage, model_id: str, provider: str, at: datetime | None = None, tier: str = ""
) -> float | None:
    """USD at the prices of the time `at`, or `None` if something was used that is not listed."""
    if (found := _find(model_id, provider)) is None:
        return None
    audio = min(usage.input_audio_tokens, usage.input_tokens - usage.cache_read_tokens)
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens or None,
        cache_write_tokens=usage.cache_write_tokens or None,
        cache_write_1h_tokens=usage.cache_write_1h_tokens or None,
        web_searches=usage.web_search_requests or None,
        storage_searches=usage.file_search_requests or None,
        input_audio_tokens=audio if audio > 0 else None,
        cache_audio_read_tokens=0 if audio > 0 else None,
        input_image_tokens=usage.input_image_tokens or None,
        output_image_tokens=usage.output_image_tokens or None,
    )
    terms = {"service_tier": tier, "speed": tier} if tier else None
    try:
        price = found[1].calc_price(
            counts, found[0], genai_request_timestamp=at, price_context=terms
        )
    except ValueError:  # The counts contradict each other.
        return None
    prices_searches = getattr(price.model_price, "web_searches_kcount", None) is not None
    return float(price.total_price) if prices_searches or not usage.web_search_requests else None
