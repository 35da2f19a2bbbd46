"""The API page pins the public names, and the messages that the docs quote are real."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[1]
MODULES = ["", ".mcp_server", ".plugins", ".plugins.kit", ".routes", ".testing", ".web", ".workers"]


def listed(page, heading=""):
    """The code spans in the first column of the tables of a page, or of one section."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [span for cell in cells for span in re.findall(r"`(.*?)`", cell)]


@pytest.mark.parametrize("module", [f"treadle{it}" for it in MODULES])
def test_the_api_page_lists_exactly_what_a_module_exports(module):
    names = listed("api.md", f"`{module}`")
    assert sorted(names) == sorted(import_module(module).__all__)
    for name in names:
        resolve_name(f"{module}:{name}")


def test_the_single_names_exist():
    assert [resolve_name(name) for name in listed("api.md", "Single names in other modules")]


def test_the_everyday_names_are_public():
    assert set() < set(listed("api.md", "Everyday names")) < set(import_module("treadle").__all__)


@pytest.mark.parametrize("module", [f"treadle{it}" for it in MODULES])
def test_public_classes_and_functions_have_docstrings(module):
    exported = [resolve_name(f"{module}:{name}") for name in import_module(module).__all__]
    defined = [it for it in exported if inspect.isclass(it) or inspect.isfunction(it)]
    # A dataclass with no docstring is given its signature as one.
    bare = [it for it in defined if not it.__doc__ or it.__doc__.startswith(f"{it.__name__}(")]
    assert [it.__name__ for it in bare] == []


@pytest.mark.parametrize("name", listed("api.md", "Everyday names"))
def test_the_methods_of_everyday_classes_have_docstrings(name):
    members = vars(resolve_name(f"treadle:{name}")).items()
    methods = {key: it for key, it in members if inspect.isfunction(it) or type(it) is property}
    assert [key for key, it in methods.items() if key[0] != "_" and not it.__doc__] == []


@pytest.fixture(scope="module")
def strings():
    trees = (ast.parse(path.read_bytes()) for path in ROOT.glob("src/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return "\n".join(node.value for node in nodes if isinstance(node.value, str))


@pytest.mark.parametrize(
    "section", ["Setting up", "During a run", "Sessions and approvals", "The web app"]
)
def test_troubleshooting_quotes_real_messages(section, strings):
    pieces = [it for message in listed("troubleshooting.md", section) for it in message.split("…")]
    assert pieces
    assert [piece for piece in pieces if piece.strip() not in strings] == []
