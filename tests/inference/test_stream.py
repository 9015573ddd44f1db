"""The network's choices are scripted by the length of the audio, and all else is real."""

from random import Random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_like.errors import InputError
from tests.helpers import RATE, sound


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 999), st.sampled_from([1.5, 5, 19, 41]), st.booleans())
def test_a_stream_joins_to_the_transcript_whatever_the_limit_cuts(roomy, script, seed, seconds, keep):
    units = [*"abcdefgh", " ", " ", "、", "“", "é", "字", "नि", "🙂"]

    def say(seconds, beam):
        own = Random(seed + seconds)
        return "a" + "".join(own.choices(units, k=own.choice([20, 70, 150])))

    script(say)
    options = {"language": "en", "vad": False, "keep_special_tokens": keep}
    transcript, stream = (run(sound(seconds), RATE, **options) for run in (roomy.transcribe, roomy.stream))
    assert ("".join(stream), stream.truncated, stream.looped) == (
        transcript.text,
        transcript.truncated,
        False,
    )


@pytest.mark.parametrize(
    "text",
    [
        "a b c d e f g h i j k l m n o p q r s t",
        "one two",
        "",
        "今日は天気が良いですね、散歩に行きましょう。",
    ],
)
def test_a_stream_over_seams_joins_to_the_transcript_and_comes_early(roomy, script, text):
    searched = script(lambda *_: text)
    expected = roomy.transcribe(sound(70), RATE, language="en", vad=False).text
    searched.clear()
    pieces = []
    for piece in roomy.stream(sound(70), RATE, language="en", vad=False):
        assert torch.is_grad_enabled()
        pieces.append((len(searched), piece))
    assert "".join(piece for _, piece in pieces) == expected
    assert len(text) < 10 or all(sum(window == number for window, _ in pieces) > 3 for number in (1, 2, 3))


def test_a_stream_flags_a_loop_and_takes_nothing_back(roomy, script, caplog):
    searched = script(lambda seconds, beam: "a " * 99 if beam == 1 else "fine")
    stream = roomy.stream(sound(1), RATE, language="en")
    assert (
        set("".join(stream)) == {"a", " "} and stream.looped and "loops" in caplog.text and len(searched) == 1
    )


def test_a_stream_that_runs_out_of_memory_says_so(roomy, script):
    def say(seconds, beam):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    script(say)
    with pytest.raises(InputError, match="memory ran out, so its text ends here"):
        list(roomy.stream(sound(1), RATE, language="en"))
