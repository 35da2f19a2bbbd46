"""Markdown as HTML that is safe to insert: no raw HTML, no images, and only web and mail links."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from html import escape, unescape
from itertools import takewhile
from operator import eq
from typing import Any
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name

_MAX_RENDERED = 1_000_000
_MAX_LINKED = 200_000
_MAX_BLOCK = 20_000
"""A longer block is not highlighted, and is not rendered again while it streams."""
_TICK_SECONDS = 0.3
"""Each 2,000 characters of the last block add as much again, since it costs more to render."""
_LINK = re.compile(r"(?i)https?://|mailto:")
_FORMULA = re.compile(
    r"\$\$((?:\\.|[^$\\])+)\$\$"
    r"|\\\[(?!\w[\w ,]*\\\])((?:\\[^][]|[^\\])+)\\\]"  # But \[1\] is an escaped citation.
    r"|\\\(((?:\\[^()]|[^\\])+)\\\)"
    r"|(?a:(?<!\w)\$(?!\s)((?:\\.|[^$\\`\n])+)(?<!\s)\$(?!\w))"  # And $5 or $6 is money.
)
_MACRO = re.compile(r"\\(def|(re)?new|Declare)")
"""A macro could make a short formula huge."""
_MATH_LAYOUT = re.compile("display(style)?|mathvariant|stretchy|fence|accent|linethickness|width")
_SPANS: HtmlFormatter[str] = HtmlFormatter(nowrap=True)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))


@lru_cache(256)
def _lexer(language: str) -> Lexer | None:
    if any(language in aliases for _, aliases, _, _ in get_all_lexers(plugins=False)):
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    return None


def _code(renderer: Any, tokens: Sequence[Token], place: int, *_: Any) -> str:
    token = tokens[place]
    code, language = token.content.removesuffix("\n"), (token.info.split() or [""])[0].lower()[:30]
    lexer = _lexer(language) if len(code) <= _MAX_BLOCK else None
    html = highlight(code, lexer, _SPANS).removesuffix("\n") if lexer else escape(code)
    return f'<pre data-language="{escape(language)}"><code>{html}</code></pre>\n'


def _formula(state: Any, silent: bool) -> bool:
    if found := _FORMULA.match(state.src, state.pos, state.posMax):
        if not silent:
            token = state.push("math", "math", 0)
            token.content, token.block = found[found.lastindex or 0], bool(found[1] or found[2])
        state.pos = found.end()
    return bool(found)


def _math(renderer: Any, tokens: Sequence[Token], place: int, *_: Any) -> str:
    """MathML, which browsers draw. The library's own markup is not safe, so its tree is used."""
    tex = tokens[place].content.replace("{aligned}", "{align*}")  # It knows only this name.
    display = "block" if tokens[place].block else "inline"
    with suppress(Exception):  # It has a class of error for each mistake.
        if len(tex) <= 2000 and not _MACRO.search(tex):
            for node in (tree := convert_to_element(tex, display=display)).iter():
                node.text = node.text and unescape(node.text)
                node.attrib = {k: v for k, v in node.attrib.items() if _MATH_LAYOUT.fullmatch(k)}
            return f'<span class="math {display}">{tostring(tree, "unicode")}</span>'
    return f"<code>{escape(tokens[place].content)}</code>"


def _link(renderer: Any, tokens: Sequence[Token], place: int, _: Any, env: Any) -> str:
    """An image becomes a link too, since loading it would send its address to another host."""
    token = tokens[place]
    url = str(token.attrs.get("href") or token.attrs.get("src") or "")
    rest = f"{escape(token.content or 'image')}</a>" if token.type == "image" else ""
    # A reference repeats its address at each use, so a short text could make a huge page.
    env["linked"] = env.get("linked", 0) + len(url)
    if not url or env["linked"] > _MAX_LINKED:
        return f"<a>{rest}"
    return f'<a href="{escape(url)}" target="_blank" rel="noopener noreferrer">{rest}'


def _cell_open(renderer: Any, tokens: Sequence[Token], place: int, *_: Any) -> str:
    """A class aligns the cell, since the page's policy forbids a `style` attribute."""
    token = tokens[place]
    side = str(token.attrs.get("style", "")).removeprefix("text-align:")
    return f'<{token.tag} class="{side}">' if side else f"<{token.tag}>"


_PARSER = _Parser("commonmark", {"html": False, "breaks": True, "linkify": True, "tasklists": True})
_PARSER.enable(["table", "strikethrough", "linkify"])
assert _PARSER.linkify
_PARSER.linkify.set({"fuzzy_link": False})  # Or setup.py would be a site in Paraguay.
_PARSER.inline.ruler.before("escape", "formula", _formula)
for _name, _rule in {
    "math": _math,
    "fence": _code,
    "code_block": _code,
    "link_open": _link,
    "image": _link,
    "th_open": _cell_open,
    "td_open": _cell_open,
}.items():
    _PARSER.add_render_rule(_name, _rule)


def render(text: str) -> str:
    if len(text) > _MAX_RENDERED:
        return f"<pre><code>{escape(text)}</code></pre>"
    return str(_PARSER.render(text))


class Draft:
    """Renders a reply as it grows, with work and bytes in proportion to its length.

    Only the last block is ever rendered again, and at most once a tick. In between, a client shows
    new text as it is, at the end of that block.
    """

    def __init__(self) -> None:
        self._source = ""
        """The Markdown of the last block, which may still change."""
        self._html = ""
        self._fresh = ""
        self._next_tick = 0.0

    @property
    def is_behind(self) -> bool:
        """Whether some text waits for the next tick."""
        return len(self._source) + len(self._fresh) <= _MAX_BLOCK and bool(self._fresh.strip())

    def add(self, text: str) -> dict[str, Any] | None:
        """Take more text, and say how the HTML changes, if it does now."""
        self._fresh += text
        if not self.is_behind or time.monotonic() < self._next_tick:
            return None
        self._next_tick = time.monotonic() + _TICK_SECONDS * (1 + len(self._source) / 2000)
        return self._render()

    def _render(self) -> dict[str, Any]:
        text = self._source + self._fresh
        self._source = text.rstrip()
        self._fresh = text[len(self._source) :]
        tokens, lines = _PARSER.parse(self._source), re.split(r"\r\n?|\n", self._source)
        # The first characters of a line do not yet say whether it carries on the block above.
        sure = len(lines) - (len(lines[-1]) < 12)
        starts = [(at, t.map[0]) for at, t in enumerate(tokens) if t.level == 0 and t.map]
        last, line = max((start for start in starts if start[1] < sure), default=(0, 0))
        settled, html = (
            _PARSER.renderer.render(part, _PARSER.options, {})
            for part in (tokens[:last], tokens[last:])
        )
        same = html[: sum(takewhile(bool, map(eq, self._html, html)))]
        self._source, self._html = "\n".join(lines[line:]), html
        keep = len(same.encode("utf-16-le")) // 2  # As JavaScript counts.
        return {"settled": settled, "keep": keep, "open": html[len(same) :], "rest": self._fresh}
