import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.web.markdown import Draft, render

TAGS = "p br a em strong s code pre span ul ol li blockquote hr table thead tbody tr th td input"
ATTRIBUTES = "href target rel class data-language start type checked disabled"
MATH_ATTRIBUTES = "display displaystyle mathvariant stretchy fence accent linethickness width"
PIECES = [
    *["<script>", "<img src=x onerror=y>", "[a](", "![a](", "javascript:x", "JaVa&#115;cript:x"],
    *["https://a.test", "data:text/html,x", "//a.test", ")", "<", ">", '"', "`", "```", "html "],
    *["\n", "\n\n", "|a|\n|-:|\n", "*", "- ", "[r]: ", "[r]", " onclick=", "&lt;", "\\", "# "],
    *["$", "$$", "\\(", "\\)", "\\text{", "}", "\\href{javascript:x}{a}", "[ ] ", "&#60;b&#62;"],
]
SAMPLE = (
    "# Tïtle 🧵\r\n\r\nSome **bold 🧵** text, and `code`.\n\n1. one\n\n2. two\n\n"
    "```python\ndef f():\n\n    return 1\n```\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n> The *end*"
)


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split() or re.fullmatch("h[1-6]|m(?!eta|ap|arq|enu|ain)[a-z]+", tag)
        for name, value in attributes:
            assert name in f"{ATTRIBUTES} {MATH_ATTRIBUTES}".split()
            assert name != "href" or re.match("https?://|mailto:", value)


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_text_never_becomes_active_html(text):
    Checker().feed(render(text))


def test_an_image_becomes_a_link_and_code_is_highlighted():
    html = render("![chart](https://a.test/c.png)\n\n```PYTHON\nimport x\n```")
    assert '<a href="https://a.test/c.png"' in html and "<img" not in html
    assert '<span class="kn">import</span>' in html


@pytest.mark.parametrize(
    "formula",
    [
        r"\text{</mtext></math><img src=x onerror=y>}",
        r"\text{&lt;script&gt;} \unicode{x3c}b\unicode{x3e}",
        r"\href{javascript:x}{a} \style{position:fixed}{b} \class{request}{c}",
        r"\def\a{xxxxxxxx}\def\b{\a\a\a\a\a\a\a\a}\def\c{\b\b\b\b\b\b\b\b}\c\c\c",
        r"\frac{<b>",
        "{" * 900,
    ],
)
def test_a_formula_makes_nothing_but_maths(formula):
    Checker().feed(html := render(f"${formula}$"))
    assert len(html) < 1500 and "request" not in html


@pytest.mark.parametrize(
    "text",
    [
        *["$x^2$", r"\(x^2\)", "$$\nx^2\n$$", "\\[\nx^2\n\\]", "a $$x^2$$", "设$x^2$为"],
        *["So:\n\\[\nx^2\n\\]", r"so \[x^2\] is", r"$x^2 \$$", r"For $4, $x^2$"],
        r"$$\begin{aligned} a &= x^2 \\ b &= 1 \end{aligned}$$",
    ],
)
def test_maths_is_read_in_each_way_that_models_write_it(text):
    assert "<msup><mi>x</mi><mn>2</mn></msup>" in render(text) and "&amp;" not in render(text)


@pytest.mark.parametrize(
    "text",
    [
        *["From $5 to $10.", "$5-$10", "5$ or 6$", "**$3.20** or **$4**", "R$ 7 (R$ 9)"],
        *["Set $HOME and $PATH", "{$sort,$limit}", "$5 in `$x$`", r"\$a\$", r"See \[2\]"],
        "Run setup.py or a.sh",
    ],
)
def test_money_variables_and_file_names_are_not_maths_or_links(text):
    assert not re.search("<(math|a )", render(text))


def test_what_follows_a_formula_on_its_line_is_kept():
    assert render(r"\[ a=1 \] (3) as shown").endswith(" (3) as shown</p>\n")


def test_a_reference_cannot_multiply_its_address_without_bound():
    html = render(f"[a]: https://a.test/{'x' * 4000}\n\n" + "[a] " * 5000)
    assert "href" in html and len(html) < 400_000


@pytest.fixture(autouse=True)
def no_wait_for_a_tick(monkeypatch):
    monkeypatch.setattr("treadle.web.markdown._TICK_SECONDS", 0)


def stream(text, size):
    """The HTML that a client ends up with, and the bytes that it was sent for that."""
    draft, settled, last, sent = Draft(), "", "", 0
    for at in range(0, len(text), size):
        if change := draft.add(text[at : at + size]):
            kept = last.encode("utf-16-le")[: 2 * change["keep"]].decode("utf-16-le")
            settled, last = settled + change["settled"], kept + change["open"]
            sent += len(json.dumps(change))
    return settled + last, sent


@pytest.mark.parametrize("size", [1, 3, 7, 50])
def test_a_streamed_reply_renders_as_the_whole_one_does(size):
    assert stream(SAMPLE, size)[0] == render(SAMPLE)


@pytest.mark.parametrize(
    ("start", "line"), [("", "A *b* c.\n\n"), ("", "- a *b*\n"), ("```python\n", "x = f(1)\n")]
)
def test_bytes_grow_in_proportion_to_the_reply(start, line):
    small, large = (stream(start + line * lines, 10)[1] for lines in (20, 80))
    assert large < 4.5 * small
