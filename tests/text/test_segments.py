import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.inference.results import WindowResult, merge_windows
from nemo_like.text.segments import SEAM_WORDS, Word, joined
from nemo_like.text.words import cut_into_words


def merged(*chunks):
    passages = [
        WindowResult(span, "en", joined(words), opening=words[:SEAM_WORDS], closing=words[-SEAM_WORDS:])
        for span, words in chunks
    ]
    return merge_windows(passages, "en", offset=None).text


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["one", "one", "one", "the"]), st.floats(0.25, 0.7), st.sampled_from([0, 0, 0.6])
        ),
        min_size=25,
        max_size=25,
    ),
    st.floats(1, 4),
    st.floats(-0.1, 0.1),
    st.sampled_from(["lost", "garbled", "whole"]),
)
def test_no_word_is_lost_or_doubled_even_a_repeated_one(spoken, seam, error, edge):
    words, time = [], 0.0
    for text, seconds, pause in spoken:
        words.append(Word(time, time + seconds, f" {text}", 1))
        time += seconds + pause

    def heard(start, end, error):
        for word in words:
            inside = min(word.end, end) - max(word.start, start)
            is_whole = start <= word.start and word.end <= end
            if is_whole or (edge != "lost" and inside > 0.1):
                text = word.word if is_whole or edge == "whole" else f" uh{end:.0f}"
                yield Word(max(word.start, start) + error, min(word.end, end) + error, text, 1)

    first, second = list(heard(0, seam + 1, 0)), list(heard(seam, 99, error))
    text = merged(((0, seam + 1), first), ((seam, 99), second))
    assert len(text.split()) == len(words)
    assert edge == "garbled" or text == joined(words)


def timed(text, start, step=0.3):
    return [Word(start + i * step, start + (i + 1) * step, w, 1) for i, w in enumerate(cut_into_words(text))]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (timed("we walked to the sta", 8.5), timed("ked to the station", 8.8), "we walked to the station"),
        (timed("he went home.", 9), timed("Home, and slept.", 9.6), "he went home, and slept."),
        (timed("it is very", 8), timed("very good", 10.1), "it is very very good"),
        (timed("今日は天気が", 8.2), timed("気がいいです", 9.4), "今日は天気がいいです"),
        (timed("a b c d", 8.8), timed("b c d e", 9.8), "a b c d e"),
        (timed("no no", 8.4) + timed(" no go", 9.4), timed("no no go on", 9.1), "no no no no go on"),
        (timed("only this", 9.4), [], "only this"),
        ([], timed("only that", 9), "only that"),
    ],
)
def test_seams(first, second, expected):
    assert merged(((0, 10), first), ((9, 20), second)) == expected
