"""`treadle models`."""

from treadle.cli.text import AsJson, print_json, print_table
from treadle.models import KnownModel, known_models


def models(*, json: AsJson = False) -> None:
    """List providers and presets, and whether their keys are set."""
    if json:
        for known in known_models():
            print_json(known)
        return
    rows = [(it.name, it.kind, it.model, _key(it)) for it in known_models()]
    print_table(("name", "kind", "model", "key"), rows)


def _key(known: KnownModel) -> str:
    if known.key_set:
        return "set"
    if not known.needs_key:
        return "not needed"
    return f"missing: {' or '.join(known.key_variables) or 'api_key'}"
