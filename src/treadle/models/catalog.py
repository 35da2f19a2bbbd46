"""What can be named as a model, and whether its key is there."""

import os

from treadle.models.model import Model
from treadle.models.presets import presets
from treadle.models.providers import PROVIDERS, UNLISTED, provider_named
from treadle.types.data import Data


class KnownModel(Data, frozen=True):
    """A provider or a preset, as `known_models` lists it."""

    name: str
    kind: str
    """`provider` or `preset`."""
    model: str
    """A provider's default model, if it has one, or the model that a preset stands for."""
    protocol: str
    base_url: str
    key_variables: tuple[str, ...]
    key_set: bool
    needs_key: bool


def known_models() -> list[KnownModel]:
    """Every provider, and then every preset. No key is in the result."""
    known = []
    for row in PROVIDERS.current.values():
        place = row.default_model, row.protocol, row.base_url
        key = row.key_variables, bool(row.key_from_environment()), row.needs_key
        known.append(KnownModel(row.name, "provider", *place, *key))
    for name, preset in presets().items():
        ref = Model(name).ref
        row = provider_named(ref.provider) or UNLISTED
        own = preset.get("api_key_env")
        variables = () if "api_key" in preset else (own,) if own else row.key_variables
        key_set = bool(preset.get("api_key")) or any(map(os.environ.get, variables))
        place, needs_key = (ref.name, ref.protocol, ref.base_url), bool(own) or row.needs_key
        known.append(KnownModel(name, "preset", *place, variables, key_set, needs_key))
    return known
