import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.plugins.kit import Ranking, passages

TEXTS = [
    "我下个月要去北京出差",
    "我家的猫叫小白",
    "東京でラーメンを食べました",
    "주문한 노트북이 고장났어요",
    "ฉันชอบกินข้าวผัด",
    "मुझे हिन्दी किताबें पसंद हैं",
    "Crème brûlée in der Hauptstraße",
    "Посылка опоздала",
    "listPullRequests on GitHub",
    "Ada’s kettles were leaking",
    "To be or not to be",
    "half \ud83d a character, and a \0 too",
]


def ranked(texts):
    ranking = Ranking()
    for text in texts:
        ranking.add(text, text)
    return ranking


@pytest.mark.parametrize(
    ("query", "place"),
    [
        ("北京", 0),
        ("猫", 1),
        ("我的猫叫什么名字？", 1),
        ("ﾗｰﾒﾝ", 2),
        ("노트북", 3),
        ("ข้าวผัด", 4),
        ("हिन्दी", 5),
        ("creme", 6),
        ("HAUPTSTRASSE", 6),
        ("посылка", 7),
        ("pull request", 8),
        ("github", 8),
        ("Did Ada's kettle leak?", 9),
        ("to be", 10),
        ("character", 11),
    ],
)
def test_it_finds_words_in_any_script_and_form(query, place):
    assert ranked(TEXTS).search(query)[0] == TEXTS[place]


@given(st.text(st.characters() | st.sampled_from('"*^:()-+{}\0\ud800'), max_size=30))
def test_no_query_is_syntax(noise):
    assert "kettle" in ranked(["kettle", "lid"]).search(f"NOT kettle {noise} NEAR(")


@given(st.text("ab \n猫", max_size=60), st.integers(2, 9))
def test_passages_add_up_to_the_text(text, size):
    parts = passages(text, size)
    assert "".join(parts) == text
    assert all(0 < len(part) <= size for part in parts)


def test_in_a_large_index_a_rare_word_decides_and_common_ones_find_the_latest():
    ranking = ranked(["parcel lost", *(f"parcel sent {n}" for n in range(9000))])
    assert ranking.search("parcel sent lost")[0] == "parcel lost"
    assert ranking.search("parcel sent")[0] == "parcel sent 8999"


def test_neighbours_come_after_the_match_and_only_from_its_group():
    ranking = Ranking()
    for group, text in [("a", "Before"), ("b", "Pets?"), ("c", "After"), ("b", "A dog. " * 40)]:
        ranking.add(text, text, group)
    assert ranking.search("pet", nearby=True) == ["Pets?", "A dog. " * 40]
