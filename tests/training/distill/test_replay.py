"""Replay: the user's own and the shipped, in a run and under a plain Trainer."""

import shutil

import lightning
import pytest

import nemo_like
from nemo_like import InputError, SpeechModule
from nemo_like.data.cuts import slots_of
from nemo_like.training.distill import examples, replay, restyle, teacher
from nemo_like.training.distill.labels import Example
from nemo_like.training.distill.replay import Replay
from tests.helpers import ROOT, SHIPPED, make_rows, read_data, read_jsonl, sound, write_rows, write_wav
from tests.training.runs import assert_same_run, compose_settings, crash


def test_the_shipped_speech_is_small_and_its_scored_sentences_are_never_replayed():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*") if path.is_file()) <= 8_000_000
    replayed, scored = (read_jsonl(SHIPPED / name) for name in ("train.jsonl", "scored.jsonl"))
    names = [row["audio_filepath"] for row in replayed + scored]
    assert sorted(names) == sorted(f"audio/{path.name}" for path in (SHIPPED / "audio").iterdir())
    spoken = "".join(path.read_text() for path in (ROOT / "scripts/replay/sentences").glob("??.txt"))
    assert all(row["text"] not in spoken for row in scored) and len({row["lang"] for row in replayed}) > 20


def test_only_the_shipped_speech_in_the_models_own_languages_is_used(model, monkeypatch):
    monkeypatch.setattr(replay, "SHIPPED_FOLDER", SHIPPED)
    model.new_languages = ("ja",)
    languages = {slots_of(row.cut)["source_lang"] for row in replay.shipped_test_rows(model)}
    assert {"en", "de"} <= languages <= {"en", "de", "hi"}


def test_canary_1b_v2_replays_only_the_languages_that_it_was_trained_on(canary, monkeypatch):
    monkeypatch.setattr(replay, "SHIPPED_FOLDER", SHIPPED)
    prompt = canary.prompt
    prompt.languages = ("en", "de", "ja", "th")

    def spoken_and_translated_into():
        rows, english = replay._shipped_rows("train.jsonl", canary, with_text=False), {"source_lang": "en"}
        targets = {teacher._translation_slots(prompt, english, draw)["target_lang"] for draw in (0, 0.5, 0.9)}
        return {slots_of(row.cut)["source_lang"] for row in rows}, targets

    assert spoken_and_translated_into() == ({"en", "de", "ja"}, {"de", "ja", "th"})
    monkeypatch.setattr("nemo_like.text.canary._V2_PIECES", {20: canary.tokenizer.pieces[20].piece})
    assert spoken_and_translated_into() == ({"en", "de"}, {"de"})
    assert prompt.resolve({"source_lang": "ja"})["source_lang"] == "ja"


def test_replay_keeps_what_plain_training_forgets_and_the_report_tells(
    adapt, taught, general, capsys, monkeypatch
):
    for name in ("_P_TIMED", "_P_CONTEXT", "_P_BLANK", "_P_TRANSLATED"):
        monkeypatch.setattr(examples, name, 0)  # This teacher never learnt those, nor to go on after a word.
    monkeypatch.setattr(examples, "_CLIPS_PER_LONG_WINDOW", 1)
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


@pytest.mark.parametrize("family", ["whisper", "canary"])
def test_the_default_run_replays_restyles_joins_and_resumes_exactly_from_its_folder_alone(
    default_run, taught, canary_run, family, tmp_path, at_step, monkeypatch, capsys
):
    model = {"whisper": taught, "canary": canary_run[0]}[family]
    seen, step = [], SpeechModule.training_step
    with monkeypatch.context() as patch:
        patch.setattr(SpeechModule, "training_step", lambda *given: seen.append(given[1]) or step(*given))
        report = default_run("checkpoint.every_n_steps=2", out="unbroken", model=model)
    assert all(batch.replayed is not None for batch in seen)
    assert {len(batch.audio) < len(batch.sources) for batch in seen} == {True, False}
    assert report["is_restyled"] and report["window"] == nemo_like.load(model).window
    assert report["general"]["is_synthetic"] and report["joined"]["after"]["written_wer"] is not None
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("Synthetic general", "Joined clips", "As written"))

    monkeypatch.setattr(teacher._Teacher, "label", crash)
    monkeypatch.setattr(restyle, "restyled", crash)
    at_step(6, crash)
    with pytest.raises(ZeroDivisionError):
        default_run("checkpoint.every_n_steps=2", model=model)
    shutil.rmtree(tmp_path / "cache")
    assert nemo_like.train("trainer.precision=32", out=tmp_path / "run")["blend"] == report["blend"]
    assert_same_run(tmp_path)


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
    monkeypatch.setattr(teacher._Teacher, "label", crash)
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


def test_a_plain_trainer_gets_the_same_protection(default_run, taught, manifest):
    model, seen = nemo_like.load(taught), []
    watch = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda *given: seen.append(given[2])
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=8, accelerator="cpu", callbacks=[watch], **quiet)
    data = read_data(model, manifest, batch_duration=4)
    trainer.fit(SpeechModule(model), data)
    assert all(batch.replayed is not None for batch in seen) and data.train_style and model.window == "full"
    assert any(len(batch.audio) < len(batch.sources) for batch in seen)


def test_the_shipped_speech_teaches_its_true_language(default_run, taught, manifest, tmp_path, monkeypatch):
    rows = [row for row in read_jsonl(SHIPPED / "train.jsonl") if row["lang"] in ("de", "en")][::25]
    (folder := tmp_path / "shipped").mkdir()
    write_rows(
        folder / "train.jsonl", [r | {"audio_filepath": str(SHIPPED / r["audio_filepath"])} for r in rows]
    )
    monkeypatch.setattr(replay, "SHIPPED_FOLDER", folder)
    labels = read_data(nemo_like.load(taught), manifest).replay.labels
    spoken = [(number, example) for number, example in enumerate(labels) if example.spans]
    assert {example.language for _, example in spoken} > {"en"}
    for number, example in spoken:
        ids, log_probs = (tensor[0] for tensor in labels.targets([number]))
        weights = log_probs.float().exp()
        assert weights[ids == example.tokens[example.first_target]].sum() > 0.39 and weights.sum() < 1.01


def test_a_model_that_can_label_nothing_trains_with_a_warning(model, manifest, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(teacher._Teacher, "_is_usable", lambda *_: False)
    assert read_data(model, manifest).replay is None and "nothing is replayed" in caplog.text


def test_replay_that_overlaps_what_is_scored_is_refused_before_labelling(
    adapt, general, tmp_path, monkeypatch
):
    monkeypatch.setattr(teacher._Teacher, "label", crash)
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


def test_replay_batches_count_their_padding(model):
    labels = [Example([], 1.5, tokens=[1, 2])] * 100
    for window, num_rows in (("full", 2), ("fit", 30)):
        assert next(Replay(None, labels, 0.5, 0).shapes(model.network.encoder, window, 120))[0] == num_rows


def test_general_speech_that_is_the_training_data_is_refused(adapt, tmp_path):
    with pytest.raises(InputError, match=r"no row left without the audio that is also in data\.general"):
        adapt(f"data.general={tmp_path / 'new.jsonl'}")


@pytest.mark.parametrize(
    "recipe", ["model=canary_tiny model.pretrained=null", "recipe=short_window", "recipe=plain"]
)
def test_some_runs_keep_nothing(recipe):
    own = compose_settings("model.pretrained=m", "data.train=t", "out=o", *recipe.split())
    assert (own.data.replay, own.data.style, own.data.join_share) == ("none", "as_written", 0)
    assert (own.model.blend, own.validation.guard) == (1, False)


def test_recipes_mean_the_same_in_any_order():
    required = ["model.pretrained=a/b", "data.train=x", "out=run"]
    first, second = (
        compose_settings(required, f"recipe=[{r}]") for r in ("new_language,adapt", "adapt,new_language")
    )
    assert first == second and first.optim.target_steps == 1_000 and first.model.blend == "auto"
