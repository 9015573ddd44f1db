import pytest

from nemo_like import InputError
from nemo_like.text.subtitles import Cue, parse_cues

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
