import html
import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.text.segments import Word, in_order, segments_of
from nemo_like.text.subtitles import LINE_WIDTH, Cue, cues_of, parse_cues, subtitle_lines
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


# Reading

SRT = "1\n00:00:01,000 --> 00:00:02,500\nIs 1 < 2\n& more\n\n2\n01:00:03,000 --> 01:00:04,000\n42\n"
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

intro
00:01.000 --> 00:02.500 align:start
<i>Is</i> 1 &lt; 2 <00:02.000>&amp; more

NOTE not
spoken

00:03.000 --> 00:04.000

last
01:00:03.000 --> 01:00:04.000
<c.loud>42</c>
"""


@pytest.mark.parametrize(
    "text",
    [
        SRT,
        VTT,
        SRT.replace("\n", " \n\n"),
        SRT.replace("\n\n", "\n"),
        SRT.replace(",", ".").replace(" --> ", "-->"),
        SRT.replace("1\n00", "00").replace("\n2\n", "\n"),
        SRT.replace("Is", '{\\an8}<font color="red">Is</FONT>').replace(",500", ",5"),
        "\n".join(reversed(SRT.split("\n\n"))),
    ],
    ids=range(8),
)
def test_subtitles_as_people_save_them(text):
    assert parse_cues(text, "a.srt") == [Cue(1, 2.5, "Is 1 < 2 & more"), Cue(3603, 3604, "42")]


def test_voices_and_scripts_without_spaces():
    text = "WEBVTT\n\n00:01.000 --> 00:02.000\n<v Ann>今日は\n晴れ"
    assert parse_cues(text, "a.vtt") == [Cue(1, 2, "今日は晴れ", "Ann")]


def test_scrolling_captions_give_each_word_once():
    lines = ["one<00:01.500><c> two</c>", "one two", "one two\nthree<00:03.500><c> four</c>"]
    text = "WEBVTT\n\n" + "".join(
        f"00:0{i}.000 --> 00:0{i + 1}.000\n{line}\n\n" for i, line in enumerate(lines)
    )
    assert [cue.text for cue in parse_cues(text, "a.vtt")] == ["one two", "three four"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("just words", "has no cues"),
        (SRT.replace("01:00:04", "00:00:04"), "line 7: the cue ends before it starts"),
        (SRT.replace("02,500", "0x"), "line 2 has times that cannot be read"),
    ],
)
def test_broken_subtitles(text, reason):
    with pytest.raises(InputError, match=f"a.srt {reason}"):
        parse_cues(text, "a.srt")


def test_scrolling_captions_that_were_converted_to_subrip():
    cues = [("0,000", "2,030", " \none"), ("2,030", "2,040", "one\n "), ("2,040", "4,000", "one\ntwo")]
    text = "".join(f"{i}\n00:00:0{a} --> 00:00:0{b}\n{lines}\n\n" for i, (a, b, lines) in enumerate(cues, 1))
    assert parse_cues(text, "a.srt") == [Cue(0, 2.03, "one"), Cue(2.04, 4, "two")]


@pytest.mark.parametrize(("voices", "ends"), [("AAAAAA", [1, 2, 3, 4, 5, 7]), ("ABABAB", [2, 3, 4, 5, 6, 7])])
def test_a_line_that_stays_up_ends_where_the_next_starts(voices, ends):
    text = "".join(f"00:0{i}.000 --> 00:0{i + 2}.000\n<v {who}>{i}\n\n" for i, who in enumerate(voices))
    assert [cue.end for cue in parse_cues(f"WEBVTT\n\n{text}", "a.vtt")] == ends
