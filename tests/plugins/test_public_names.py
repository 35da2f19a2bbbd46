"""The built-in plugins use only what a user's plugin can, and know nothing of each other."""

import ast
import re
from pathlib import Path

import pytest

import treadle
from treadle.plugins import kit, workspace

PLUGINS = Path(kit.__file__).parents[1]
LAYERS = ("errors", "types", "tools", "models", "prompts", "sessions", "runtime")
PUBLIC = {f"treadle.{layer}": getattr(treadle, layer).__all__ for layer in LAYERS}
PUBLIC["treadle.plugins.kit"] = kit.__all__
PUBLIC["treadle.plugins.workspace"] = workspace.__all__
BUILT_IN = sorted({it.stem for it in PLUGINS.iterdir() if it.name[0].isalpha()} - {"kit"})


def imports(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = "treadle?" if node.level else node.module
            yield from ((module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


@pytest.mark.parametrize("plugin", BUILT_IN)
def test_a_built_in_plugin_imports_only_public_names(plugin):
    sources = [*PLUGINS.glob(f"{plugin}.py"), *PLUGINS.glob(f"{plugin}/**/*.py")]
    private = [
        f"{source.name}: {module}.{name}"
        for source in sources
        for module, name in imports(source)
        if module.startswith("treadle")
        and not f"{module}.".startswith(f"treadle.plugins.{plugin}.")
        and name not in PUBLIC.get(module, ())
    ]
    assert sources and not private


def test_all_of_the_kit_is_documented():
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text(encoding="utf-8")
    table = page.partition("## The kit")[2]
    assert [name for name in kit.__all__ if not re.search(rf"\b{name}[(`]", table)] == []
