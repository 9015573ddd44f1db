"""The clips and examples that the teacher is given, and the labels that it makes."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like import InputError, SpeechDataModule
from nemo_like.data.split import hold_out
from nemo_like.decoding.search import Hypothesis
from nemo_like.training.distill import teacher
from nemo_like.training.distill.examples import LoadedClip, crop_requests, replay_requests
from nemo_like.training.distill.labels import PseudoLabels
from nemo_like.training.distill.speech import Span, clips_of
from tests.helpers import (
    RATE,
    sound,
    write_rows,
    write_wav,
)


def test_the_labels_keep_times_context_and_silence_in_use(adapt, taught, general, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher._Teacher, "_is_usable", lambda *_: True)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))
    write_wav(general / "long.wav", np.tile(sound(0.5), 27))
    write_wav(general / "silent.wav", np.zeros(RATE, np.float32))
    (general / "broken.wav").write_bytes(b"RIFF")
    report = adapt(f"data.replay={general}", "trainer.max_steps=1", "model.blend=1")
    [folder], model = (tmp_path / "run/labels").iterdir(), nemo_like.load(taught)
    labels, token = PseudoLabels(folder), model.tokenizer.token_id
    timed = [one for one in labels if token("<|notimestamps|>") not in one.tokens]
    assert timed and all(one.tokens[one.prompt_length] >= model.prompt.time_token(0) for one in timed)
    assert any(one.tokens[0] == token("<|startofprev|>") for one in labels)
    assert all(one.tokens[one.first_target - 1] == token("<|startoftranscript|>") for one in labels)
    assert any(not one.spans for one in labels) and any(len(one.spans) > 1 for one in labels)
    assert max(one.seconds for one in labels) <= 6 and labels.num_dropped == 1
    assert [problem["where"].endswith("broken.wav") for problem in report["skipped"]["data.replay"]] == [True]
    assert report["general"]["measure"] == "drift" and report["general"]["before"]["wer"] == 0


@pytest.mark.parametrize(("tokens", "is_cut"), [([], False), ([220, 70] * 12, False), ([70], True)])
def test_loops_and_empty_texts_are_not_labels(taught, manifest, general, monkeypatch, tokens, is_cut):
    monkeypatch.setattr(
        teacher, "search", lambda _, __, prompts, **___: [Hypothesis(tokens, is_cut)] * len(prompts)
    )
    with pytest.raises(InputError, match=r"could label no clip of data\.replay"):
        SpeechDataModule(nemo_like.load(taught), manifest, replay=general, style="as_written", seed=77).setup(
            "fit"
        )


def test_blank_texts_and_unreadable_held_out_clips_do_no_harm(adapt, general, tmp_path):
    rows = [{"audio_filepath": str(path), "text": ""} for path in sorted(general.iterdir())]
    replay = [f"data.replay={write_rows(tmp_path / 'replay.jsonl', rows)}", "trainer.max_steps=1"]
    assert adapt(*replay, out="blank")["general"]["measure"] == "drift"
    [held], _ = hold_out(np.zeros(24), np.arange(24), 0)
    write_wav(general / f"{held:02}.wav", sound(0.5) * np.nan)
    report = adapt(*replay)
    assert (
        report["general"]["is_synthetic"]
        and f"row {held + 1}" in report["skipped"]["data.replay"][0]["where"]
    )


@given(st.lists(st.floats(0, 200), min_size=1, max_size=30), st.floats(60, 3_000), st.integers(0, 9))
def test_clips_fit_the_window_and_the_budget_and_never_overlap(durations, budget, seed):
    clips = clips_of(np.array(durations), 30, budget, seed)
    assert clips == sorted(clips) and all(0 < clip.duration <= 30 for clip in clips)
    assert min(sum(durations), budget - 30) - 1e-6 <= sum(clip.duration for clip in clips) <= budget + 1e-6
    for clip, following in zip(clips, [*clips[1:], None], strict=False):
        is_last = following is None or following.row != clip.row
        assert clip.offset + clip.duration <= (durations[clip.row] if is_last else following.offset) + 1e-6


@given(st.lists(st.integers(800, 30 * RATE), min_size=1, max_size=5), st.integers(0, 99))
def test_every_example_is_the_audio_that_its_spans_name(tiny, lengths, seed):
    model, generator = _loaded(tiny), np.random.default_rng(seed)
    rows = [generator.standard_normal(length, np.float32) for length in lengths]
    clips = [LoadedClip(Span(n, 2.0, len(audio) / RATE), audio) for n, audio in enumerate(rows)]
    for request in (q for plan in (crop_requests, replay_requests) for q in plan(clips, model, generator)):
        assert 0 < len(request.audio) <= 30 * RATE
        pieces = [
            rows[row][round((offset - 2) * RATE) :][: round(duration * RATE)]
            for row, offset, duration in request.example.spans
        ]
        assert np.array_equal(np.concatenate(pieces or [request.example.noise()]), request.audio)


_loaded = functools.cache(nemo_like.load)
