"""`treadle models`."""

from cyclopts import App

from treadle.cli.app import COMPLETED, FAILED
from treadle.cli.model_checks import NAMES, Check
from treadle.cli.text import AsJson, print_json, print_table
from treadle.errors import ContextOverflow, MediaRefused, ModelError
from treadle.models import KnownModel, Model, known_models
from treadle.types.reply import Reply, total_cost

models = App(name="models", version_flags=())


@models.default
def list_models(*, json: AsJson = False) -> None:
    """List providers and presets, and whether their keys are set."""
    if json:
        for known in known_models():
            print_json(known)
        return
    rows = [(it.name, it.kind, it.model, _key(it)) for it in known_models()]
    print_table(("name", "kind", "model", "key"), rows)


@models.command
async def check(name: str, /, *, base_url: str | None = None) -> int:
    """Have a short real conversation with a model, and print what works and what it cost."""
    model = Model(name, base_url=base_url, fallbacks=())
    model = model.replace(max_tokens=model.settings.max_tokens or 4096)
    rows, replies = [], []
    for each in NAMES:
        run = Check(model)
        try:
            detail = await getattr(run, each)()
            outcome = "no" if detail else "works"
        except ModelError as error:  # A small window, or no eyes, is the model's own limit.
            outcome = "no" if isinstance(error, ContextOverflow | MediaRefused) else "failed"
            detail = str(error)
        await run.model.aclose()
        rows.append((each.replace("_", " "), outcome, *_spent(run.replies), detail))
        replies += run.replies
        if each == "stream" and not replies:  # It cannot be reached at all.
            break
    rows.append(("total", "", *_spent(replies), ""))
    print_table(("check", "outcome", "tokens", "cost", ""), rows)
    return FAILED if any(row[1] == "failed" for row in rows) else COMPLETED


def _spent(replies: list[Reply]) -> tuple[str, str]:
    cost = total_cost(reply.charge() for reply in replies)
    tokens = sum(reply.usage.total_tokens for reply in replies)
    return str(tokens), "unknown" if cost is None else f"${cost:.4f}"


def _key(known: KnownModel) -> str:
    if known.key_set:
        return "set"
    if not known.needs_key:
        return "not needed"
    keys = " or ".join(known.key_variables) or "api_key"
    is_cloud = known.name in ("azure", "bedrock", "vertex")
    return f"the cloud's sign-in, or {keys}" if is_cloud else f"missing: {keys}"
