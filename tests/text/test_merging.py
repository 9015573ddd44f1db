import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.text.merging import merge_texts


@given(st.lists(st.tuples(st.integers(5, 20), st.integers(0, 4)), min_size=1, max_size=6))
def test_distinct_words_are_neither_lost_nor_doubled(chunks):
    texts, end = [], 0
    for num_new, overlap in chunks:
        texts.append(" ".join(f"w{index}" for index in range(max(0, end - overlap), end + num_new)))
        end += num_new
    assert merge_texts(texts).split() == [f"w{index}" for index in range(end)]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["we walked to the sta", "ked to the station"], "we walked to the station"),
        (["we walked to the.", "To the station."], "we walked to the station."),
        (["he went home.", "Home, and slept."], "he went home, and slept."),
        (["the dog ran far away", "and then the cat slept"], "the dog ran far away and then the cat slept"),
        (["今日は天気が", "気がいいです"], "今日は天気がいいです"),
        (["first", "", "first again"], "first first again"),
        (["  as\tis "], "as\tis"),
        ([], ""),
    ],
)
def test_seams(texts, expected):
    assert merge_texts(texts) == expected
