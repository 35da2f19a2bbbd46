"""Providers as data: the table of their rows, and how a model's name finds its row."""

from treadle.models.providers.row import Provider, Quirks
from treadle.models.providers.table import PROVIDERS, UNLISTED, provider_named, register_provider

__all__ = ["PROVIDERS", "UNLISTED", "Provider", "Quirks", "provider_named", "register_provider"]
