from hypothesis import given
from hypothesis import strategies as st

from treadle.cli.blocks import Blocks

BLOCKS = [
    "# Title",
    "1. One\n\n   more of one",
    "````md\n```\n\nnot the end\n```\n\n````",
    "```inline``` is no fence",
    "The end",
]


@given(st.lists(st.integers(1, 20), min_size=1))
def test_blocks_do_not_depend_on_how_the_text_is_cut(sizes):
    text, blocks, found = "\n\n".join(BLOCKS), Blocks(), []
    for size in [*sizes, len(text)]:
        found += blocks.feed(text[:size])
        text = text[size:]
    assert [*found, blocks.flush()] == BLOCKS


def test_the_preview_of_long_code_is_short_and_still_code():
    blocks = Blocks()
    blocks.feed("```python\n" + "".join(f"x = {number}\n" for number in range(1000)) + "y")
    assert blocks.tail(2) == "```python\nx = 998\nx = 999\ny"
