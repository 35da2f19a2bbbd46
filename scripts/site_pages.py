"""Gathers the site's pages into a folder: `python scripts/site_pages.py FOLDER`.

The manual is written to be read in the repository, and its pages keep their paths here. The site
adds a page for each source file that they link to, and a reference for each section of api.md.
"""

import json
import posixpath
import re
import shutil
import sys
from pathlib import Path

from pathspec import GitIgnoreSpec

ROOT = Path(__file__).resolve().parents[1]
API = "docs/api.md"
FENCED = re.compile(r"(^```.*?^```$)", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#]+")
FIRST_CELL = re.compile(r"(?<=^\| )`.*?(?= \|)", re.MULTILINE)
NAME = re.compile(r"`(.*?)`")
ARGUMENTS = {
    "treadle.Agent": {
        "treadle.runtime.config.Config": "Arguments of an agent",
        "treadle.runtime.config.RunArguments": "Options of a run",
    },
    "treadle.tool": {"treadle.tools.base.Facts": "Facts of a tool"},
}
"""The private classes that declare a public name's keywords, and their headings."""
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"


def files_in(folder: str) -> list[str]:
    ignored = GitIgnoreSpec.from_lines((ROOT / ".gitignore").read_text().splitlines())
    return sorted(ignored.match_tree_files(ROOT / folder, negate=True))


def address(path: str) -> str:
    """Where the site has a file or a folder of the repository."""
    if path.endswith((".md", ".png", ".svg")):
        return path.replace("README.md", "index.md")
    # With its dots, a hidden file would be left out, and index.html would replace a folder's page.
    return f"source/{path.replace('.', '-')}.md"


def markdown(path: str) -> str:
    """A page as it is, a folder as a list of its files, and any other file as a block of code."""
    if (ROOT / path).is_dir():
        name = posixpath.basename(path)
        items = "".join(f"- [`{file}`]({name}/{file})\n" for file in files_in(path))
        return f"{UNSEARCHED}# `{path}/`\n\n{items}"
    text = (ROOT / path).read_text(encoding="utf-8")
    if path.endswith(".md"):
        # GitHub needs a bar escaped in a table's code, where the generator would show the escape.
        text = re.sub(r"^\|.*", lambda row: row[0].replace("\\|", "|"), text, flags=re.MULTILINE)
        return text.replace("```python fragment", "```python")
    return f"{UNSEARCHED}# `{path}`\n\n``````{Path(path).suffix[1:]}\n{text}\n``````\n"


def relink(path: str, text: str) -> tuple[str, list[str]]:
    """The text with its links as the site needs them, and the paths that they lead to."""
    targets = []

    def moved(link: re.Match[str]) -> str:
        targets.append(posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0])))
        return posixpath.relpath(address(targets[-1]), posixpath.dirname(address(path)) or ".")

    pieces = FENCED.split(text)
    pieces[::2] = [LINK.sub(moved, prose) for prose in pieces[::2]]
    return "".join(pieces), targets


def link_names(section: str, module: str) -> tuple[str, list[str]]:
    """A section of api.md with each name linked to its entry, and those names in full."""
    names = []

    def linked(name: re.Match[str]) -> str:
        names.append(name[1] if "." in name[1] else f"{module}.{name[1]}")
        return f"[{name[0]}][{names[-1]}]"

    return FIRST_CELL.sub(lambda cell: NAME.sub(linked, cell[0]), section), names


def reference(api: str) -> tuple[str, dict[str, list[str]]]:
    """api.md with its names linked, and the names that each of its sections is first to list."""
    text, *sections = re.split(r"^(?=##+ )", api, flags=re.MULTILINE)
    pages: dict[str, list[str]] = {}
    module = "treadle"
    for section in sections:
        title = section.partition("\n")[0].strip("#` ")
        module = title if title.startswith("treadle") else module
        section, names = link_names(section, module)
        text += section
        if new := [name for name in names if not any(name in page for page in pages.values())]:
            pages[title] = new
    return text, pages


def entry(name: str) -> str:
    """What tells mkdocstrings to describe a name."""
    text = f"::: {name}\n\n"
    for source, heading in ARGUMENTS.get(name, {}).items():
        options = {"heading": heading, "toc_label": heading, "inherited_members": True}
        text += f"::: {source}\n    options: {json.dumps(options)}\n\n"
    return text


def navigation() -> dict[str, list[str]]:
    """The README's tables of pages, each under the name in its first cell."""
    manual = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    tables = re.findall(r"^\| (.*?) \|.*\n((?:\|.*\n)+)", manual, re.MULTILINE)
    return {title: [address(path) for path in LINK.findall(rows)] for title, rows in tables}


def gather(folder: Path) -> None:
    pages = folder / "pages"
    shutil.rmtree(pages, ignore_errors=True)

    def write(path: str, content: bytes) -> None:
        (pages / path).parent.mkdir(parents=True, exist_ok=True)
        (pages / path).write_bytes(content)

    nav = navigation()
    waiting = ["README.md"]
    while waiting:
        path = waiting.pop()
        if (pages / address(path)).exists():
            continue
        if not address(path).endswith(".md"):
            write(path, (ROOT / path).read_bytes())
            continue
        text = markdown(path)
        if path.endswith(".md") or (ROOT / path).is_dir():
            text, targets = relink(path, text)
            waiting += targets
        if path == API:
            text, entries = reference(text)
            for title, names in entries.items():
                page = f"reference/{re.sub(r'[ .]', '-', title.lower())}.md"
                write(page, f"# {title}\n\n{''.join(map(entry, names))}".encode())
                nav.setdefault("Reference", []).append(page)
        write(address(path), text.encode())

    sections = "".join(f"{{ {json.dumps(it)} = {json.dumps(nav[it])} }}, " for it in nav)
    settings = (ROOT / "zensical.toml").read_text(encoding="utf-8")
    settings = settings.replace("[project]\n", f'[project]\nnav = ["index.md", {sections}]\n')
    (folder / "zensical.toml").write_text(settings, encoding="utf-8")


if __name__ == "__main__":
    gather(Path(sys.argv[1]))
