import html
import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.text.segments import Word, in_order, segments_of
from nemo_like.text.subtitles import LINE_WIDTH, cues_of, subtitle_lines
from nemo_like.text.words import cut_into_words

PIECES = [" the", " remarkable", " end.", " Mr.", " so,", "語", "。", "「", " " + "x" * 100, " -"]


def segments(text, lengths=(0.3,)):
    words, time = [], 0.0
    for word, seconds in zip(cut_into_words(text), itertools.cycle(lengths)):
        words.append(Word(time, time + min(seconds, 1), word, 0.5))
        time += seconds
    return segments_of(in_order(words))


@given(st.text("a語 \n。「」(-\u0301"))
def test_words_join_to_their_text(text):
    assert "".join(cut_into_words(text)) == text


def test_segments_end_with_sentences_and_long_pauses():
    found = segments("Mr. Smith left. 「はい。」彼は said so - twice", [0.3] * 8 + [3])
    assert [segment.text for segment in found] == ["Mr. Smith left.", "「はい。」", "彼は said so -", "twice"]


@given(st.lists(st.sampled_from(PIECES), max_size=80), st.lists(st.floats(0, 4), min_size=1, max_size=5))
def test_cues_are_readable_in_order_and_hold_all_the_text(pieces, lengths):
    text = "".join(pieces).strip()
    cues = list(cues_of(segments(text, lengths)))
    assert "".join(line for _, _, lines in cues for line in lines).replace(" ", "") == text.replace(" ", "")
    for start, end, lines in cues:
        assert 0.299 < end - start < 7.001 and len(lines) <= 2
        assert all(0 < len(line) + line.count("語") <= LINE_WIDTH for line in lines)
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(cues))


def test_a_cue_stays_long_enough_to_read():
    assert subtitle_lines(segments("Yes."), "srt") == ["1", "00:00:00,000 --> 00:00:01,000", "Yes.", ""]


def test_text_cannot_break_a_cue_or_style_it():
    hostile = segments("a\n\n2\n00:00:09,000 --> 00:00:10,000 <b>b</b> {\\an8} \x1b[2J 1 < 2 & c")
    for format in ("srt", "vtt"):
        text = "\n".join(subtitle_lines(hostile, format))
        blocks = text.strip().removeprefix("WEBVTT\n\n").split("\n\n")
        assert [block.count("-->") for block in blocks] == [1] * len(list(cues_of(hostile)))
        assert not re.search("<[/b]|\x1b", text) and (format == "vtt" or "{" not in text)
    assert "<b>b</b>" in html.unescape(text)


def lines_of(text, lengths=(0.3,)):
    return [line for _, _, lines in cues_of(segments(text, lengths)) for line in lines]


@pytest.mark.parametrize(
    "phrase",
    [
        *("Dr. Smith", "Mr Smith", "Gov. Brown", "J. K. Rowling", "St. Louis", "No. 5", "U.S. Senate"),
        *("e.g. Paris", "am 3. Oktober", "der 2. Weltkrieg", "z. B. Berlin", "Nr. 7", "Sra. García"),
        *("M. Dupont", "5. května", "А. С. Пушкин", "ул. Ленина"),
    ],
)
def test_no_cue_or_line_ends_with_an_abbreviation_or_ordinal(phrase):
    for num_before, num_after in itertools.product(range(18), (3, 8, 15)):
        text = f"Look {'word ' * num_before}{phrase}{' word' * num_after}."
        bound = re.sub("^(am|der) ", "", phrase)
        assert any(bound in line for line in lines_of(text)), lines_of(text)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Take vitamin C.", "It helps."],
        ["We met in the U.S.", "Then we left."],
        ["The answer is 3.", "John knew it."],
        ["Das war 1990.", "Berlin feierte."],
        ["Das Kind ist 3.", "Es lacht."],
        ["Sie wurde 3. Siegerin und ist froh."],
        ["He said no.", "Nobody came."],
        ["it is late.", "we go."],
        ["好的。", "OK，走吧。"],
    ],
)
def test_a_dot_that_ends_a_sentence_still_ends_a_segment(sentences):
    text = ("" if "。" in sentences[0] else " ").join(sentences)
    assert [segment.text for segment in segments(text)] == sentences


@pytest.mark.parametrize(
    "text",
    [
        "我们今天下午在会议室讨论了新的计划，大家都觉得这个方案非常好",
        "我們今天下午開會,大家都覺得這個方案非常適合我們公司",
        "他在会议上介绍了我们公司的新产品，2020年以后的销售情况非常好",
        "昨日は雨が降っていたので、図書館で新しいコンピューターの本を読みました",
    ],
)
@pytest.mark.parametrize("seconds", [0.15, 0.3])
def test_chinese_and_japanese_break_at_a_comma(text, seconds):
    lines = lines_of(text, [seconds])
    assert lines[0][-1] in "，,、" and "".join(lines) == text


def test_with_no_comma_they_break_between_words():
    for start in range(6):
        text = "私は" + "毎日" * start + "図書館で新しいコンピューターの使い方を勉強しています"
        assert all(any(w in line for line in lines_of(text)) for w in ("図書館", "コンピューター", "新しい"))
