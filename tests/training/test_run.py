import json
import shlex
from functools import partial

import pytest

import nemo_like
from nemo_like import InputError
from nemo_like.training.module import SpeechModule
from tests.helpers import (
    held_out_manifest,
    make_rows,
    read_jsonl,
    read_metrics,
    same_weights,
    sound,
    write_rows,
    write_wav,
)


@pytest.fixture
def train(tiny, manifest, tmp_path):
    def run(*overrides, out="run", is_plain=True):
        common = [
            *["recipe=plain", "model.decode_window=fit"] * is_plain,
            f"model.pretrained={tiny}",
            f"data.train={manifest}",
            "data.batch_duration=4",
            "trainer=cpu",
        ]
        return nemo_like.train(common, "trainer.max_epochs=1", *overrides, out=tmp_path / out)

    return run


@pytest.fixture(scope="module")
def learnt(tiny, tmp_path_factory):
    """A finished run whose model knows the four test sounds."""
    folder = tmp_path_factory.mktemp("données, 1")
    manifest = write_rows(folder / "train.jsonl", make_rows(folder, 40))
    settings = {
        "model.pretrained": tiny,
        "data.train": manifest,
        "data.test": held_out_manifest(folder),
        "out": folder / "run",
    }
    settings |= {
        "optim.lr": 5e-3,
        "trainer.max_steps": 131,
        "trainer.precision": 32,
        "data.batch_duration": 8,
        "recipe": "plain",
    }
    return settings, nemo_like.train(settings)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_learns_and_leaves_its_proof(learnt):
    settings, report = learnt
    out = settings["out"]
    assert report == json.loads((out / "report.json").read_text())
    assert report["verdict"] == "better" and report["test"]["before"]["wer"] >= 100
    assert report["test"]["after"]["wer"] == 0 and report["examples"]
    assert [entry["step"] for entry in report["history"]] == [0, 66, 131]
    assert {str(path.relative_to(out)) for path in snapshot(out)} == {
        *("checkpoints/last.ckpt", "config.yaml", "metrics.csv", "report.json", "run.json"),
        "report.html",
        *("model/model.safetensors", "model/nemo_like.json", "model/tokenizer.json"),
        *("split/train.jsonl", "split/val.jsonl", "checkpoints/previous.ckpt"),
        *(f"checkpoints/best/step-{n}/{file.name}" for n in (66, 131) for file in (out / "model").iterdir()),
    }
    assert [int(row["step"]) for row in read_metrics(out) if row["train_loss"]] == list(range(1, 132))
    assert [int(row["step"]) for row in read_metrics(out) if row["val_wer"]] == [0, 66, 131]


def test_evaluate_gives_the_reports_figures_on_the_saved_split(learnt, tiny):
    settings, report = learnt
    split = settings["out"] / "split"
    for model, name in ((tiny, "before"), (settings["out"], "after")):
        scores = nemo_like.evaluate(model, split / "val.jsonl")
        assert all(scores[key] == report["validation"][name][key] for key in ("wer", "cer", "wer_interval"))
    files = [
        {row["audio_filepath"] for row in read_jsonl(split / f"{name}.jsonl")} for name in ("train", "val")
    ]
    assert [len(names) for names in files] == [38, 2] and not files[0] & files[1]


def test_the_same_command_again_changes_nothing_and_its_next_command_works(learnt, capsys, cli):
    settings, report = learnt
    before = snapshot(settings["out"])
    assert nemo_like.train(settings) == report
    out, err = capsys.readouterr()
    assert "already finished" in err and snapshot(settings["out"]) == before
    audio = settings["data.train"].with_name("3.wav")
    command = [audio if word == "YOUR_AUDIO" else word for word in shlex.split(out.splitlines()[-1])]
    assert cli(*command[1:])[:2] == (0, "1/2\n")


def test_another_run_is_never_overwritten(learnt, manifest):
    settings, _ = learnt
    before = snapshot(settings["out"])
    for change, message in (
        ({"optim.lr": 0.1}, "optim.lr was 0.005 and is now 0.1"),
        ({"data.train": manifest}, "data.train has other content"),
        ({"model.pretrained": settings["out"]}, "model.pretrained has other content"),
        ({"out": settings["out"] / "model"}, "something other than a training run"),
        ({"out": settings["out"] / "report.json"}, "something other than a training run"),
    ):
        with pytest.raises(InputError, match=message):
            nemo_like.train(settings | change)
    assert snapshot(settings["out"]) == before


def test_training_that_makes_things_worse_says_so_and_keeps_the_starting_model(learnt, tmp_path, capsys):
    settings, _ = learnt
    wrong = write_rows(tmp_path / "wrong.jsonl", make_rows(tmp_path, 8, texts=["zzz"]))
    changes = {
        "data.train": wrong,
        "data.val": settings["data.train"],
        "data.test": None,
        "trainer.max_steps": 30,
    }
    report = nemo_like.train(
        settings | changes | {"model.pretrained": settings["out"], "out": tmp_path / "run"}
    )
    assert report["verdict"] == "worse" and report["best_step"] == 0
    out = capsys.readouterr().out
    assert "Worse: validation WER goes from" in out and "the model kept is the starting one" in out
    assert same_weights(nemo_like.load(tmp_path / "run"), nemo_like.load(settings["out"]))


@pytest.mark.parametrize(
    ("stop_at", "overrides"),
    [
        (5, ["checkpoint.every_n_steps=5"]),
        (4, ["trainer.val_check_interval=3"]),
        (7, ["trainer.check_val_every_n_epoch=1"]),
        (4, ["checkpoint.every_n_steps=2", "trainer.accumulate_grad_batches=2", "data.num_workers=1"]),
    ],
)
def test_an_interrupted_run_continues_to_the_same_weights(
    train, tmp_path, monkeypatch, capsys, stop_at, overrides
):
    overrides = [*overrides, "trainer.max_epochs=3", "optim.lr=1e-3"]
    # One case has the default recipe's joining and restyling.
    train = partial(train, is_plain="data.num_workers=1" not in overrides)
    unbroken = train(overrides, out="unbroken")
    step = SpeechModule.training_step

    def interrupt(self, *arguments):
        if self.global_step == stop_at:
            raise KeyboardInterrupt
        return step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SpeechModule, "training_step", interrupt)
        train(overrides)
    resumed = train(overrides)
    assert "Continuing from step" in capsys.readouterr().err
    assert resumed["history"] == unbroken["history"]
    assert same_weights(
        *(nemo_like.load(tmp_path / out / "checkpoints/last.ckpt") for out in ("run", "unbroken"))
    )
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "unbroken")


def test_bad_rows_are_skipped_counted_and_named(train, tmp_path, caplog):
    rows = make_rows(tmp_path, 70)
    write_wav(tmp_path / "long.wav", sound(31))
    write_wav(tmp_path / "nan.wav", sound(1) * float("nan"))
    faults = {
        "not valid JSON": "{",
        "gone.wav does not exist": rows[0] | {"audio_filepath": "gone.wav"},
        "at most 30 s": rows[0] | {"audio_filepath": "long.wav"},
        "over the model's 48 tokens": rows[0] | {"text": "word " * 20},
        "a language that this model lacks": rows[0] | {"lang": "xx"},
        "no transcript": rows[0] | {"text": None},
        "NaN": rows[0] | {"audio_filepath": "nan.wav"},
    }
    path = write_rows(tmp_path / "mixed.jsonl", [*faults.values(), *rows])
    skipped = train(f"data.train={path}", "trainer.max_epochs=2")["skipped"]["data.train"]
    assert [problem["where"] for problem in skipped] == [f"{path} row {number}" for number in range(1, 8)]
    for reason, problem in zip(faults, skipped, strict=True):
        assert reason in problem["reason"] and problem["where"] in caplog.text


@pytest.mark.parametrize("found_while_training", [False, True])
def test_over_a_tenth_unusable_stops_the_run(train, manifest, tmp_path, found_while_training, monkeypatch):
    if found_while_training:
        monkeypatch.setattr("nemo_like.data.corpus._MAX_SECONDS_DECODED_AHEAD", 0)
    for index in range(3):
        path = write_wav(tmp_path / f"{index}.wav", sound(1) * float("nan"))
        if not found_while_training:
            path.unlink()
    with pytest.raises(InputError, match=r"3 of the 20 rows in data\.train cannot be used"):
        train()
    assert (tmp_path / "run").exists() == found_while_training


def test_languages_come_from_the_row_the_source_the_setting_or_detection(train, model, tmp_path):
    rows = [{key: row[key] for key in ("audio_filepath", "text")} for row in make_rows(tmp_path, 8, ["a"])]
    path = write_rows(tmp_path / "m.jsonl", rows)
    assert train(f"data.train={path}")["language"] == model.transcribe(tmp_path / "0.wav").language
    write_rows(path, [rows[0] | {"lang": "ja"}, *rows[1:]])
    train({"data.train": [path, {"path": path, "language": "hi"}]}, "data.language=German", out="other")
    saved = [row for name in ("train", "val") for row in read_jsonl(tmp_path / f"other/split/{name}.jsonl")]
    assert sorted(row.get("source_lang") or row["lang"] for row in saved) == ["de"] * 7 + ["hi"] * 8 + ["ja"]


def test_a_long_validation_recording_is_scored_as_evaluate_scores_it(train, tiny, tmp_path):
    write_wav(tmp_path / "long.wav", sound(45))
    path = write_rows(
        tmp_path / "val.jsonl", [{"audio_filepath": "long.wav", "text": "a b " * 40, "lang": "en"}]
    )
    before = train(f"data.val={path}", "trainer.max_steps=1", is_plain=False)["validation"]["before"]
    assert before["cer"] == nemo_like.evaluate(tiny, path)["cer"] and before["loss"] is None


def test_the_metric_and_the_windows_can_be_set(train, tmp_path):
    train = partial(train, is_plain=False)
    report = train(
        "validation.metric=loss", "model.window=full", "optim.lr=1e-3", "trainer.val_check_interval=7"
    )
    assert report["best_step"] == min(report["history"], key=lambda entry: entry["loss"])["step"] > 0
    assert all(list(entry["wer_by_window"]) == ["full"] for entry in report["history"])
    train("validation.metric=loss", "model.decode_window=fit", "optim.lr=1e-3", out="fit")
    assert [nemo_like.load(tmp_path / out).window for out in ("run", "fit")] == ["full", "fit"]


def test_a_runs_config_repeats_it(train, tmp_path):
    first = train("trainer.max_epochs=2", is_plain=False)
    assert (
        nemo_like.train(config=tmp_path / "run/config.yaml", out=tmp_path / "again")["history"]
        == first["history"]
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.window=short", "Choose from: fit, full"),
        ("data.language=xx", "data.language is 'xx'"),
        ("data.batch_duration=0", "data.batch_duration cannot be 0"),
        ("data.test=gone.jsonl", "gone.jsonl does not exist"),
        ("data.val=[{path:a.jsonl,weight:0}]", "a.jsonl has the weight 0"),
        ("model.spec_augment.time_width=3", "from 0 to 1"),
        ("trainer.precision=7", "trainer setting is not valid"),
        ("trainer.accelerator=abacus", "trainer setting is not valid"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(train, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train(override)
    assert not (tmp_path / "run").exists()


def test_a_run_that_diverges_stops(train):
    with pytest.raises(InputError, match="loss is not finite"):
        train("optim.lr=1e30", "trainer.max_epochs=5")
