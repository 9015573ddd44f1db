import functools
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet, Recording

import nemo_like
from nemo_like import InputError, SpeechModule
from nemo_like.data.overlap import hold_out
from nemo_like.decoding.search import Hypothesis
from nemo_like.training import report as reporting
from nemo_like.training.distill import teacher
from nemo_like.training.distill.labels import Example, PseudoLabels
from nemo_like.training.distill.replay import Replay
from nemo_like.training.distill.speech import Span, _clips_of
from tests.helpers import (
    RATE,
    assert_close,
    make_rows,
    same_weights,
    sound,
    write_rows,
    write_wav,
)
from tests.training.runs import OLD_TEXTS, assert_same_run, compose_settings, crash, last


@pytest.fixture
def adapt(train, taught, tmp_path, general):
    rows = []
    for index in range(12):
        write_wav(tmp_path / f"new{index}.wav", sound(0.4 + 0.01 * index, seed=5 + index % 2))
        rows.append({"audio_filepath": f"new{index}.wav", "text": ["on", "sun"][index % 2], "lang": "en"})
    new = write_rows(tmp_path / "new.jsonl", rows)
    common = [f"data.train={new}", f"data.val={new}", "optim.lr=3e-3", "validation.normalizer=none"]
    common += ["data.replay=none", "data.style=as_written", "data.join_share=0"]
    return lambda *overrides, **keywords: train(
        *common, *overrides, model=[f"model.pretrained={taught}", "recipe=adapt"], **keywords
    )


def test_replay_keeps_what_plain_training_forgets_and_the_report_tells(
    adapt, taught, general, capsys, monkeypatch
):
    for share in ("_TIMED_SHARE", "_CONTEXT_SHARE", "_BLANK_SHARE", "_TRANSLATED_SHARE"):
        monkeypatch.setattr(teacher, share, 0)  # This teacher never learnt those, nor to go on after a word.
    monkeypatch.setattr(teacher, "_CLIPS_PER_LONG_WINDOW", 1)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(general.parent / "cache"))
    old = [f"data.general={taught.parent / 'old.jsonl'}", "trainer.max_steps=60", "model.blend=1"]
    old.append("trainer.val_check_interval=60")
    plain = adapt(*old, out="plain")
    assert "clearly worse than the starting one at general speech" in capsys.readouterr().out
    kept = adapt(*old, f"data.replay={general}")
    assert "Warning" not in capsys.readouterr().out
    assert plain["validation"]["after"]["wer"] == kept["validation"]["after"]["wer"] == 0
    assert kept["general"]["measure"] == "wer" and kept["window"] == "full"
    assert kept["general"]["after"]["wer"] == 0 and plain["general"]["after"]["wer"] > 30


def test_the_lessons_keep_times_context_and_silence_in_use(adapt, taught, general, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher._Teacher, "_is_sound", lambda *_: True)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))
    write_wav(general / "long.wav", np.tile(sound(0.5), 27))
    write_wav(general / "silent.wav", np.zeros(RATE, np.float32))
    (general / "broken.wav").write_bytes(b"RIFF")
    report = adapt(f"data.replay={general}", "trainer.max_steps=1", "model.blend=1")
    [folder], model = (tmp_path / "run/labels").iterdir(), nemo_like.load(taught)
    lessons, token = PseudoLabels(folder), model.tokenizer.token_id
    timed = [one for one in lessons if token("<|notimestamps|>") not in one.tokens]
    assert timed and all(one.tokens[one.prompt_length] >= model.prompt.time_token(0) for one in timed)
    assert any(one.tokens[0] == token("<|startofprev|>") for one in lessons)
    assert all(one.tokens[one.first_target - 1] == token("<|startoftranscript|>") for one in lessons)
    assert any(not one.spans for one in lessons) and any(len(one.spans) > 1 for one in lessons)
    assert max(one.seconds for one in lessons) <= 6 and lessons.num_dropped == 1
    assert [problem["where"].endswith("broken.wav") for problem in report["skipped"]["data.replay"]] == [True]
    assert report["general"]["measure"] == "drift" and report["general"]["before"]["wer"] == 0


def test_a_run_with_replay_resumes_exactly_after_a_move_and_labels_once(
    adapt, general, tmp_path, at_step, monkeypatch
):
    settings = [
        "recipe=[adapt,lora]",
        "model.lora.rank=4",
        "checkpoint.every_n_steps=2",
        "validation.metric=loss",
    ]
    report = adapt(*settings, f"data.replay={general}", out="unbroken")
    monkeypatch.setattr(teacher, "_label", crash)
    at_step(6, crash)
    with pytest.raises(ZeroDivisionError):
        adapt(*settings, f"data.replay={general}")
    assert (tmp_path / "run/checkpoints/last.ckpt").exists()
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "other cache"))
    resumed = adapt(*settings, f"data.replay={general.rename(tmp_path / 'moved here')}")
    assert_same_run(tmp_path)
    assert resumed["blend"] == report["blend"]
    with pytest.raises(InputError, match=r"data\.replay has other content"):
        adapt(*settings, "data.replay=none")


def test_a_blend_lies_between_the_two_models_and_an_extended_run_blends_once(adapt, taught, tmp_path, capsys):
    for steps in (4, 6):
        report = adapt("model.blend=0.25", f"trainer.max_steps={steps}", "validation.metric=loss")
        start, trained, blend = (
            model.network.decoder.embedding
            for model in (nemo_like.load(taught), last(tmp_path / "run"), nemo_like.load(tmp_path / "run"))
        )
        assert report["best_step"] == steps
        assert_close(blend - start, 0.25 * (trained - start), 1e-3)
    assert "Synthetic general before" in capsys.readouterr().out and report["general"]["is_synthetic"]


def test_replay_that_overlaps_what_is_scored_is_refused_before_labelling(
    adapt, general, tmp_path, monkeypatch
):
    monkeypatch.setattr(teacher, "_label", crash)
    shutil.copy(tmp_path / "new3.wav", general / "a copy.wav")
    with pytest.raises(InputError, match=r"data\.replay overlaps data\.val.*a copy\.wav.*new\.jsonl row 4"):
        adapt(f"data.replay={general}")
    write_wav(tmp_path / "talk.wav", sound(5))
    row = {"audio_filepath": "talk.wav", "text": "yes", "lang": "en"}
    test = write_rows(tmp_path / "test.jsonl", [row | {"offset": 2, "duration": 1}])
    for offset, outcome in ((2.5, InputError), (3, ZeroDivisionError)):
        rows = [row | {"offset": start, "duration": 1} for start in (0, offset)]
        with pytest.raises(outcome):
            adapt(f"data.replay={write_rows(tmp_path / 'replay.jsonl', rows)}", f"data.test={test}")
    assert not (tmp_path / "run").exists()


def test_canary_replays_too_and_needs_the_language(train, canary_run, general, tmp_path):
    twi = write_rows(tmp_path / "twi.jsonl", [row | {"lang": "tw"} for row in make_rows(tmp_path, 20)])
    settings = [f"model.pretrained={canary_run[0]}", "recipe=adapt", f"data.replay={general}"]
    with pytest.raises(InputError, match=r"data\.replay: .*00\.wav: it has no language"):
        train(*settings)
    with pytest.raises(InputError, match=r"data\.replay: .*it has no language.*path:FOLDER"):
        train(*settings, "data.language=tw", "model.add_languages=[{code:tw,like:en}]", f"data.train={twi}")
    report = train(*settings, "data.language=en", "trainer.max_steps=2", "optim.lr=1e-5")
    assert report["window"] == "fit" and report["general"]["after"]["wer"] == 0
    with pytest.raises(InputError, match="needs a Whisper"):
        train(f"model.pretrained={canary_run[0]}", "recipe=short_window", out="other")


def test_a_student_learns_the_fitted_window_from_audio_alone(
    train, taught, general, tmp_path, capsys, at_step
):
    model = [f"model.pretrained={taught}", "recipe=short_window", f"data.train={general}", "data.language=en"]
    settings = [*model, f"data.val={taught.parent / 'old.jsonl'}", "optim.lr=2e-3", "trainer.max_steps=40"]
    report = train(*settings, model=[])
    student = nemo_like.load(tmp_path / "run")
    assert student.window == "fit" and report["best_step"] == 40
    assert [student.transcribe(sound(0.5, seed), RATE, language="en").text for seed in range(4)] == [
        *OLD_TEXTS
    ]
    assert report["general"]["measure"] == "wer" and "times as fast" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/report.json").read_text()) == report == train(*settings, model=[])


def test_the_student_is_kept_however_far_it_is_from_its_teacher(train, taught, general, tmp_path):
    settings = [f"model.pretrained={taught}", "recipe=[short_window,lora]", f"data.train={general}"]
    report = train(*settings, "optim.lr=1", "trainer.max_steps=2", model=[])
    assert report["general"]["measure"] == "drift" and report["general"]["after"]["wer"] > 5
    assert nemo_like.load(tmp_path / "run").window == "fit"
    assert same_weights(nemo_like.load(tmp_path / "run"), last(tmp_path / "run"))
    assert any(line.startswith("Warning") for line in reporting.describe(report, tmp_path))


def test_mixed_cuts_blank_texts_and_unreadable_held_out_clips_do_no_harm(
    adapt, train, taught, general, tmp_path
):
    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut().pad(0.9) for path in sorted(general.iterdir()))
    cuts.to_file(tmp_path / "cuts.jsonl")
    student = [f"model.pretrained={taught}", "recipe=short_window", f"data.train={tmp_path / 'cuts.jsonl'}"]
    assert train(*student, "trainer.max_steps=1", model=[], out="student")["train_seconds"] == 20.7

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


def test_loops_and_empty_texts_are_not_taught(adapt, general, monkeypatch):
    for found in (Hypothesis([], False), Hypothesis([220, 70] * 12, False), Hypothesis([70], True)):
        monkeypatch.setattr(
            teacher._Teacher, "_search", lambda _, asked, *__, found=found: [found] * len(asked)
        )
        with pytest.raises(InputError, match=r"could label no clip of data\.replay"):
            adapt(f"data.replay={general}", "seed=77")


def test_replay_batches_count_their_padding(model):
    lessons = [Example([], 1.5, tokens=[1, 2])] * 100
    for window, num_rows in (("full", 2), ("fit", 30)):
        assert next(Replay(None, lessons, 0.5, 0).shapes(model.network.encoder, window, 120))[0] == num_rows


def test_general_speech_that_is_the_training_data_is_refused(adapt, tmp_path):
    with pytest.raises(InputError, match=r"no row left without the audio that is also in data\.general"):
        adapt(f"data.general={tmp_path / 'new.jsonl'}")


def test_recipes_mean_the_same_in_any_order():
    required = ["model.pretrained=a/b", "data.train=x", "out=run"]
    first, second = (
        compose_settings(required, f"recipe=[{r}]") for r in ("new_language,adapt", "adapt,new_language")
    )
    assert first == second and first.optim.target_steps == 1_000 and first.model.blend == "auto"


def test_the_own_window_is_the_one_that_the_model_decodes_with(model):
    assert SpeechModule(model, window="own").window == "sampled"
    assert SpeechModule(model, window="own", decode_window="fit").window == "fit"
    model.window = "fit"
    assert SpeechModule(model, window="own").window == "fit"


@given(st.lists(st.floats(0, 200), min_size=1, max_size=30), st.floats(60, 3_000), st.integers(0, 9))
def test_clips_fit_the_window_and_the_budget_and_never_overlap(durations, budget, seed):
    clips = _clips_of(np.array(durations), 30, budget, seed)
    assert clips == sorted(clips) and all(0 < clip.duration <= 30 for clip in clips)
    assert min(sum(durations), budget - 30) - 1e-6 <= sum(clip.duration for clip in clips) <= budget + 1e-6
    for clip, following in zip(clips, [*clips[1:], None], strict=False):
        is_last = following is None or following.row != clip.row
        assert clip.offset + clip.duration <= (durations[clip.row] if is_last else following.offset) + 1e-6


@given(st.lists(st.integers(800, 30 * RATE), min_size=1, max_size=5), st.integers(0, 99))
def test_every_question_is_the_audio_that_its_spans_name(tiny, lengths, seed):
    model, generator = _loaded(tiny), np.random.default_rng(seed)
    rows = [generator.standard_normal(length, np.float32) for length in lengths]
    heard = [teacher.LoadedClip(Span(n, 2.0, len(audio) / RATE), audio) for n, audio in enumerate(rows)]
    for question in (
        q for plan in (teacher.crop_requests, teacher.replay_requests) for q in plan(heard, model, generator)
    ):
        assert 0 < len(question.audio) <= 30 * RATE
        pieces = [
            rows[row][round((offset - 2) * RATE) :][: round(duration * RATE)]
            for row, offset, duration in question.lesson.spans
        ]
        assert np.array_equal(np.concatenate(pieces or [question.lesson.noise()]), question.audio)


_loaded = functools.cache(nemo_like.load)
