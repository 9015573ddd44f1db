"""The network's choices are scripted by the length of the audio, and all else is real."""

import dataclasses

import numpy as np
import pytest
import torch

from nemo_like.decoding import search as searches
from nemo_like.inference import hypothesis, timestamps
from tests.helpers import RATE, sound

PHRASE = "to be or not to be me "


def hear(model, *lengths):
    return model.transcribe([sound(seconds) for seconds in lengths], RATE, language="en")


def test_a_short_loop_is_stopped_early_and_tried_with_a_beam_alone(roomy, script, monkeypatch):
    searched = script(lambda seconds, beam: "a " * 99 if seconds == 1 and beam == 1 else "fine")
    lengths, step = [], searches._Batch.next_logits
    monkeypatch.setattr(
        searches._Batch, "next_logits", lambda s, *a: lengths.append(s.num_generated) or step(s, *a)
    )
    state = torch.get_rng_state()
    assert [(t.text, t.truncated, t.looped) for t in hear(roomy, 1, 3)] == [("fine", False, False)] * 2
    assert searched == [(3, 1), (1, 1), (1, 4)] and max(lengths) < 40
    assert torch.equal(state, torch.get_rng_state())


def test_a_loop_that_stays_is_flagged_and_trimmed_and_spares_its_neighbour(roomy, script):
    script(lambda seconds, beam: "so " + "a " * 99 if seconds == 1 else "fine")
    looping, other = hear(roomy, 1, 3)
    assert looping.looped and looping.truncated and looping.text.startswith("so a") and len(looping.text) < 10
    assert (other.text, other.looped, other.truncated) == ("fine", False, False)


@pytest.mark.parametrize(
    ("seconds", "text"), [(1.5, "one one one one"), (3, "b a a a a a a a n"), (0.6, "1000000")]
)
def test_what_people_really_repeat_is_left_alone(roomy, script, seconds, text):
    searched = script(lambda *_: text)
    assert [(t.text, t.looped) for t in hear(roomy, seconds)] == [(text, False)] and len(searched) == 1


@pytest.mark.parametrize(("in_each_half", "expected"), [(PHRASE * 2, PHRASE * 4), ("to be ", "to be to be")])
def test_a_repeated_sentence_stays_only_if_the_halves_hear_it_too(roomy, script, in_each_half, expected):
    script(lambda seconds, beam: PHRASE * 4 if seconds == 12 else in_each_half)
    [transcript] = hear(roomy, 12)
    assert (transcript.text, transcript.looped) == (expected.strip(), False)
    stream = roomy.stream(sound(12), RATE, language="en")
    assert "".join(stream) == (PHRASE * 4).strip() and stream.looped == (expected != PHRASE * 4)


def hear_words(model, monkeypatch, words, seconds):
    """The model says `words` at an even pace, in whatever window hears their middles, and attends to each."""
    middles = (np.arange(len(words)) + 0.5) * seconds / len(words)

    def said(window):
        spoken = zip(words, middles - window.span[0], strict=True)
        return [(word, middle) for word, middle in spoken if 0 <= middle < window.seconds]

    def text_of(window):
        return "".join(word for word, _ in said(window)).strip()

    def rescored(model, hyp):
        real = hypothesis.rescored(model, hyp)
        times = [middle for word, middle in said(hyp.window) for _ in word.encode()]
        # A text is encoded with a space before it, whether or not its words have them.
        times = times if words[0][0] == " " else times[:1] + times
        times = [*times, *[hyp.window.seconds] * len(real.attention)][: len(real.attention)]
        frames = torch.arange(real.attention.shape[1]) * hyp.encoded.frame_seconds
        return dataclasses.replace(
            real, attention=(-(((frames - torch.tensor(times)[:, None]) * 20) ** 2)).softmax(-1)
        )

    monkeypatch.setattr(hypothesis, "attention_of", lambda *given: rescored(*given).attention)
    monkeypatch.setattr(timestamps, "rescored", rescored)
    return text_of


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ([f" {number}" for number in range(120)], 29),
        ([f" {number}" for number in range(150)], 50),
        ([chr(0x4E00 + number) for number in range(110)], 25),
    ],
    ids=["one window", "chunks", "no spaces"],
)
def test_a_text_past_the_token_limit_goes_on_from_where_it_ends(roomy, script, monkeypatch, words, seconds):
    text_of = hear_words(roomy, monkeypatch, words, seconds)
    searched = script(text_of, by_window=True)
    options = {"language": "en", "vad": False}
    transcript = roomy.transcribe(sound(seconds), RATE, timestamps="word", **options)
    assert (transcript.text, transcript.truncated) == ("".join(words).strip(), False) and len(searched) > 2
    stream = roomy.stream(sound(seconds), RATE, **options)
    pieces = list(stream)
    assert ("".join(pieces), stream.truncated) == (transcript.text, False) and len(pieces) > len(words) / 2


def test_a_text_that_no_one_could_say_in_the_time_stays_truncated(roomy, script):
    endless = " ".join(map(str, range(99)))
    script(lambda *_: endless)
    [transcript] = hear(roomy, 4)
    assert transcript.truncated and not transcript.looped and transcript.text == endless[:123].strip()


@pytest.mark.parametrize(("seconds", "beam", "most"), [(6, 1, 7), (16, 1, 15), (30, 1, 15), (1, 4, 4)])
def test_a_model_that_always_loops_costs_a_bounded_number_of_searches(roomy, script, seconds, beam, most):
    searched = script(lambda *_: "a " * 99)
    assert roomy.transcribe(sound(seconds), RATE, language="en", beam=beam).looped
    assert sum(width for _, width in searched) <= most
