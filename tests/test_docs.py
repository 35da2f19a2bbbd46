"""Every `python` block of the README and the docs runs, and every link in them leads somewhere."""

import ast
import asyncio
import inspect
import json
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from treadle import ModelAdapter, Usage
from treadle.models.adapter import intercept

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each block, and whether it runs here. One with a title is a file: see test_guides.py."""
    text = page.read_text()
    return [
        ("\n" * text.count("\n", 0, block.start(2)) + block[2], block[1] == "python")
        for block in FENCED.finditer(text)
        if block[1].startswith("python")
    ]


def sample(schema):
    """The plainest value that fits a schema."""
    if "enum" in schema or "anyOf" in schema:
        return schema["enum"][0] if "enum" in schema else sample(schema["anyOf"][0])
    if schema.get("type") == "object":
        return {name: sample(field) for name, field in schema.get("properties", {}).items()}
    return {"string": "text", "array": [], "boolean": True}.get(schema.get("type"), 1)


class PlainModel(ModelAdapter):
    async def stream(self, request):
        yield json.dumps(sample(request.output_schema)) if request.output_schema else "An answer."
        yield Usage(10, 2)


def run_examples(page):
    module = sys.modules["example"] = types.ModuleType("example")
    with intercept(PlainModel()), asyncio.Runner() as runner:
        for source, whole in examples(page):
            code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if whole and inspect.iscoroutine(result := eval(code, vars(module))):
                runner.run(result)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    done = subprocess.run([sys.executable, __file__, page], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings
            ]


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in manual] == []


if __name__ == "__main__":
    run_examples(Path(sys.argv[1]))
