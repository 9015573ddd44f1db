"""Recordings with a speaker on each channel."""

import io
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like import InputError
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.inputs import as_clip
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.outputs import format_lines
from nemo_like.inference.reader import OpenClip
from nemo_like.inference.results import WindowResult, merge_channels, settled_turns
from nemo_like.text.segments import Word
from nemo_like.text.subtitles import LINE_WIDTH, parse_cues
from tests.audio.helpers import call, spoken
from tests.helpers import RATE, sound, write_wav

TURNS = [(0, 0, "test-00-john"), (1, 1, "test-02-cori"), (0, 8, "test-01-john")]


@pytest.fixture(scope="module")
def pair():
    """The second speaker talks over the first, who then goes on."""
    return call(*((channel, start, spoken(name)) for channel, start, name in TURNS))


@pytest.fixture(scope="module")
def path(pair, tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("call") / "call.wav", pair.T)


@pytest.fixture(scope="module")
def result(whisper_tiny, path):
    return nemo_like.transcribe(whisper_tiny, path, channel="each", timestamps="word")[0]


def text_of(result, channel):
    return " ".join(segment["text"] for segment in result["segments"] if segment["channel"] == channel)


def test_each_channel_gets_its_own_text_and_they_merge_in_time_order(whisper_tiny, pair, result):
    alone = whisper_tiny.transcribe(list(pair), RATE)
    assert [text_of(result, 0), text_of(result, 1)] == [transcript.text for transcript in alone]
    assert result["pred_text"] == " ".join(segment["text"] for segment in result["segments"])
    turns = [line.partition(":")[0] for line in format_lines([result], "txt", has_turns=True)]
    assert turns == ["Channel 0", "Channel 1", "Channel 0"]


@pytest.mark.parametrize("own", [3, [{"channel": 0, "text": "the reference"}]])
def test_a_rows_own_segments_are_not_taken_for_turns(own):
    assert format_lines([{"pred_text": "heard", "segments": own}], "txt") == ["heard"]


def test_the_command_gives_turns_in_a_file_as_on_the_terminal(cli, path, tmp_path):
    command = ["transcribe", "openai/whisper-tiny", path, "--channel", "each"]
    printed = cli(*command)[1]
    cli(*command, "--output", tmp_path / "call.txt")
    assert printed.count("Channel ") == 3 and (tmp_path / "call.txt").read_text() == printed


def test_a_call_is_not_averaged_unless_that_is_asked(whisper_tiny, pair, path, result):
    found = whisper_tiny.transcribe(pair, RATE)
    assert (found.text, found.segments) == (result["pred_text"], None)
    assert "".join(whisper_tiny.stream(path)) == found.text
    [mixed] = nemo_like.transcribe(whisper_tiny, path, channel="mix", timestamps="segment")
    assert "before lunch" in found.text and len(mixed["pred_text"]) < 0.8 * len(found.text)
    assert not any("channel" in segment for segment in mixed["segments"])


def test_bleed_is_not_written_twice(whisper_tiny):
    pair = call((0, 0, spoken("test-00-john")), (1, 7, spoken("test-02-cori")))
    segments = whisper_tiny.transcribe(pair + 0.1 * pair[::-1], RATE, channel="each").segments
    assert {(segment.channel, segment.start > 6.5) for segment in segments} == {(0, False), (1, True)}


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_subtitles_name_the_channel_and_keep_their_times_in_an_overlap(result, format):
    lines = format_lines([result], format)
    cues = parse_cues("\n".join(lines), f"call.{format}")
    for channel in (0, 1):
        own = [cue.text for cue in cues if cue.speaker == f"Channel {channel}"]
        assert " ".join(own) == text_of(result, channel)
    assert next(cue.start for cue in cues if cue.speaker == "Channel 1") < min(cues[0].end, 1.5)
    assert format == "vtt" or max(map(len, lines)) <= LINE_WIDTH


def test_timed_text_names_the_channel_of_each_word_in_time_order(result):
    lines = format_lines([result], "txt", is_timed=True)
    assert [line[:13] for line in lines] == sorted(line[:13] for line in lines)
    assert " ".join(line.split("Channel 1: ")[1] for line in lines if "Channel 1" in line) == text_of(
        result, 1
    )


def test_a_killed_job_goes_on_within_a_channel(roomy, script, tmp_path):
    def say(window):
        return f"at {window.start} by {np.abs(window.samples).sum():.0f}."

    def say_until_killed(window):
        if window.start:
            raise KeyboardInterrupt
        return say(window)

    path = write_wav(tmp_path / "a.wav", np.stack([sound(50, 1), 0.8 * sound(50, 2), sound(50, 3)]).T)
    options = {
        "channel": "each",
        "vad": False,
        "batch_size": 2,
        "language": "en",
        "output": tmp_path / "a.jsonl",
    }
    script(say, by_window=True)
    whole = nemo_like.transcribe(roomy, path, **options)
    assert {segment["channel"] for segment in whole[0]["segments"]} == {0, 1, 2}
    script(say_until_killed, by_window=True)
    with pytest.raises(KeyboardInterrupt):
        nemo_like.transcribe(roomy, path, **options)
    script(say, by_window=True)
    resumed = nemo_like.transcribe(roomy, path, **options)
    assert resumed[0]["pred_text"] == whole[0]["pred_text"]
    assert (whole.statistics["num_batches"], resumed.statistics["num_batches"]) == (3, 2)


def test_a_second_speaker_who_comes_late_replaces_the_mix_and_memory_stays_level(roomy, tmp_path):
    speech = np.resize(spoken("test-00-john"), 200 * RATE)
    path = write_wav(tmp_path / "a.wav", call((0, 0, speech), (1, 40, spoken("test-02-cori"))).T)
    opened = OpenClip(WindowDecoder(roomy, DecodeOptions()), as_clip(path, None, DecodeOptions(), {}, ""))
    read, peaks = [], []
    tracemalloc.start()
    for reader, window in opened.windows():
        read.append((reader.channel, window.span[0]))
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    apart = [(start, channel) for channel, start in read if channel is not None]
    assert read[0][0] is None and apart == sorted(apart) and apart[0][0] < 1
    assert [round(start) for start, channel in apart if channel] == [40]
    assert len(apart) > 7 and peaks[-1] < 1.1 * peaks[-5] < 1e8


@st.composite
def windows_of_a_channel(draw):
    results, start = [], draw(st.integers(0, 9))
    for overlaps in draw(st.lists(st.booleans(), max_size=4)):
        texts = draw(st.lists(st.sampled_from([" a", " b", " c."]), max_size=6))
        words = [Word(start + place, start + place + 0.9, text, 1.0) for place, text in enumerate(texts)]
        closing = words[-2:] if overlaps else []
        results.append(
            WindowResult((start, start + 6), "en", "", words=words, opening=words[:2], closing=closing)
        )
        start += 5 if overlaps else draw(st.integers(6, 9))
    return results


@settings(max_examples=60)
@given(st.lists(windows_of_a_channel(), min_size=2, max_size=3))
def test_text_that_is_given_early_is_never_taken_back(channels):
    whole = merge_channels(channels, "en", offset=None, warning=None).text
    order = sorted((result.span[0], channel) for channel, own in enumerate(channels) for result in own)
    given, since = "", 0.0
    for last in order:
        so_far = [[r for r in own if (r.span[0], channel) <= last] for channel, own in enumerate(channels)]
        turns, since = settled_turns(so_far, since, last[0])
        given += turns
        assert whole.startswith(given.lstrip())


def test_a_live_pipe_says_that_it_averages_a_call(roomy, script, path, monkeypatch, caplog):
    script(lambda *_: "Some words.")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert next(roomy.stream("-", language="en")) and "has a speaker on each channel" in caplog.text
    with pytest.raises(InputError, match="leave out --stream"):
        roomy.stream("-", channel="each")


def test_what_cannot_take_each_channel_says_so(cli, tiny, path, tmp_path):
    code, _, message = cli("transcribe", tiny, path, "--channel", "both")
    assert code == 2 and "Give a number, each or mix" in message
    with pytest.raises(InputError, match="cannot name a track or channel"):
        nemo_like.align(tiny, path, tmp_path / "out.jsonl", channel="each")
    with pytest.raises(InputError, match="a step has one sound"):
        nemo_like.video_steps(path, channel="each")
