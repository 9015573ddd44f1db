"""recipe=short_window: a student that learns from audio alone."""

import json

from lhotse import CutSet, Recording

import nemo_like
from nemo_like import SpeechModule
from nemo_like.training import retention, summary
from tests.helpers import OLD_TEXTS, RATE, same_weights, sound
from tests.training.runs import last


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
    assert any(line.startswith("Warning") for line in summary.describe(report, tmp_path))


def test_the_own_window_is_the_one_that_the_model_decodes_with(model):
    assert SpeechModule(model, window="own").window == "sampled"
    assert SpeechModule(model, window="own", decode_window="fit").window == "fit"
    model.window = "fit"
    assert SpeechModule(model, window="own").window == "fit"


def test_a_student_takes_mixed_cuts_and_decodes_its_held_out_replay_once(
    train, taught, general, tmp_path, monkeypatch
):
    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut().pad(0.9) for path in sorted(general.iterdir()))
    cuts.to_file(tmp_path / "cuts.jsonl")
    stages, transcribe_clips = [], retention.transcribe_clips

    def noted(model, clips, *arguments, **options):
        if "stage" in options and "old.jsonl" in clips[0].where:
            stages.append(options["stage"])
        return transcribe_clips(model, clips, *arguments, **options)

    monkeypatch.setattr(retention, "transcribe_clips", noted)
    student = [f"model.pretrained={taught}", "recipe=short_window", f"data.train={tmp_path / 'cuts.jsonl'}"]
    report = train(*student, f"data.replay={taught.parent / 'old.jsonl'}", "trainer.max_steps=1", model=[])
    assert report["train_seconds"] == 20.7 and report["speed"]["ratio"] > 0
    assert len(stages) == 2, "once for the teacher, and once for the student"
