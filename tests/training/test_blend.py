"""The default run: what it replays, restyles, measures and chooses, and what a resumed one inherits."""

import json
import shutil

import lightning
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like import InputError, SpeechDataModule, SpeechModule
from nemo_like.data.cuts import text_of, training_texts
from nemo_like.data.sources import read_rows
from nemo_like.inference import transcribe
from nemo_like.text.normalizers import normalized_words
from nemo_like.training import blend, retention
from nemo_like.training.blend import ALPHAS, Candidate
from nemo_like.training.distill import replay, restyle, teacher
from nemo_like.training.retention import Retention, clear_rise
from tests.helpers import DEMO, ROOT, SHIPPED, assert_close, make_rows, read_jsonl, write_rows
from tests.training.runs import assert_same_run, compose_settings, crash, last


def test_the_shipped_speech_is_small_and_its_scored_sentences_are_never_replayed():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*") if path.is_file()) <= 8_000_000
    replayed, scored = (read_jsonl(SHIPPED / name) for name in ("train.jsonl", "scored.jsonl"))
    names = [row["audio_filepath"] for row in replayed + scored]
    assert sorted(names) == sorted(f"audio/{path.name}" for path in (SHIPPED / "audio").iterdir())
    spoken = "".join(path.read_text() for path in (ROOT / "scripts/replay/sentences").glob("??.txt"))
    assert all(row["text"] not in spoken for row in scored) and len({row["lang"] for row in replayed}) > 20


def test_only_the_models_own_languages_are_replayed(model, monkeypatch):
    monkeypatch.setattr(replay, "SHIPPED_FOLDER", SHIPPED)
    model.new_languages = ("ja",)
    assert {cut.supervisions[0].language or cut.lang for cut in replay._shipped_cuts(model)} == {
        "en",
        "de",
        "hi",
    }


def bare_demo(tmp_path, change=str.upper, count=6, **fields):
    rows = [
        row | {"audio_filepath": str(DEMO / row["audio_filepath"]), "text": change(row["text"][:-1])} | fields
        for row in read_jsonl(DEMO / "train.jsonl")[::2]
        if "," not in row["text"] and row["text"].endswith(".")
    ]
    return write_rows(tmp_path / "bare.jsonl", rows[:count])


def trained_texts(model, path, **settings):
    data = SpeechDataModule(model, path, path, replay=None, join_share=0, **settings)
    batches = list(data.train_dataloader())
    for batch in batches:
        decoded = [model.tokenizer.decode(row) for row in batch.transcript.tolist()]
        assert decoded == [" ".join(training_texts(cut)) for cut in batch.cuts]
    return {text_of(cut): " ".join(training_texts(cut)) for batch in batches for cut in batch.cuts}


@pytest.mark.parametrize("change", [str.upper, str.lower])
def test_a_corpus_with_no_style_is_trained_in_the_models(whisper_tiny, tmp_path, capsys, change):
    texts = trained_texts(whisper_tiny, bare_demo(tmp_path, change))
    assert texts[change("She has taken apixaban since her ablation last spring")].lower().endswith("spring.")
    assert texts[change("Start apixaban tonight and recheck the creatinine on Monday")].endswith(
        " on Monday."
    )
    for given_text, text in texts.items():
        assert text[0].isupper() and not text.isupper()
        assert normalized_words(text, "basic") == normalized_words(given_text, "basic")
    assert capsys.readouterr().err.count("with the starting model's case and punctuation") == 1


def test_a_corpus_too_large_to_restyle_ahead_gets_the_starting_models_style_all_the_same(
    model, manifest, monkeypatch
):
    ahead = trained_texts(model, manifest)
    monkeypatch.setattr(restyle, "_MAX_SECONDS_AHEAD", 0)
    data = SpeechDataModule(model, manifest, manifest, replay=None, join_share=0)
    model.network.decoder.embedding.data.neg_()
    cuts = [cut for batch in data.train_dataloader() for cut in batch.cuts]
    assert {text_of(cut): training_texts(cut)[0] for cut in cuts} == ahead != {text: text for text in ahead}


@pytest.mark.parametrize(
    ("texts", "fields", "style", "is_restyled"),
    [
        (["go on", "no"], {}, "auto", True),
        (["go on", "no"], {}, "as_written", False),
        (["go on", "no"], {"pnc": "no"}, "auto", False),
        (["go on", "no"], {"lang": "de"}, "model", False),
        (["Go on.", "no"], {}, "auto", False),
        (["Go on.", "no"], {}, "model", True),
        (["はい", "いいえ"], {"lang": "ja"}, "model", False),
    ],
)
def test_which_text_is_restyled(model, tmp_path, texts, fields, style, is_restyled):
    model.new_languages = ("de",)
    path = write_rows(tmp_path / "m.jsonl", [row | fields for row in make_rows(tmp_path, 8, texts)])
    assert bool(SpeechDataModule(model, path, path, replay=None, style=style).train_style) == is_restyled


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["GO", "we", "can't", "3", "wir", "KÖNNEN", "<unk>"]), min_size=1, max_size=5)
)
def test_restyling_never_changes_a_word(model, canary, manifest, words):
    cut = read_rows(manifest, with_text=True)[0].cut
    cut.supervisions[0].text = " ".join(words)
    for own in (model, canary):
        [texts] = restyle.restyled(own, [cut])
        assert texts is None or [w.rstrip(",.?!;:").lower() for w in texts[0].split() if w not in "?!"] == [
            word.lower() for word in words
        ]


def test_check_names_a_corpus_with_no_style_once(tmp_path):
    kinds = [found["kind"] for found in nemo_like.check(bare_demo(tmp_path))["findings"]]
    assert kinds.count("no_style") == 1
    assert "no_style" not in str(nemo_like.check(bare_demo(tmp_path, lambda text: f"{text}."))["findings"])


@pytest.fixture
def default_run(train, taught, monkeypatch, tmp_path):
    """The small teacher writes nonsense for real speech, which will do as labels."""
    monkeypatch.setattr(teacher._Teacher, "_is_sound", lambda *_: True)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))

    def run(*overrides, out="run", model=taught):
        common = {"model.pretrained": model, "data.train": tmp_path / "train.jsonl", "trainer.precision": 32}
        common["data.val"] = common["data.train"]
        length = ["trainer.max_steps=8", "data.batch_duration=4", "optim.lr=1e-3", "validation.metric=loss"]
        return nemo_like.train(common, length, *overrides, out=tmp_path / out)

    return run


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

    monkeypatch.setattr(teacher, "_label", crash)
    monkeypatch.setattr(restyle, "restyled", crash)
    at_step(6, crash)
    with pytest.raises(ZeroDivisionError):
        default_run("checkpoint.every_n_steps=2", model=model)
    shutil.rmtree(tmp_path / "cache")
    assert nemo_like.train("trainer.precision=32", out=tmp_path / "run")["blend"] == report["blend"]
    assert_same_run(tmp_path)


def test_an_adapter_is_blended_as_its_model_is(default_run, tmp_path):
    default_run("recipe=lora", "model.lora.rank=4", "model.blend=0.7")
    models = (
        nemo_like.load(tmp_path / "run"),
        nemo_like.load(tmp_path / "run/adapter"),
        last(tmp_path / "run"),
    )
    ours, adapted, whole = (m.network.decoder.layers[0].feed_forward.up.weight for m in models)
    assert_close(ours, adapted, 1e-5)
    assert (ours - whole).abs().max() > 100 * (ours - adapted).abs().max()


def test_a_plain_trainer_gets_the_same_protection(default_run, taught, manifest):
    model, seen = nemo_like.load(taught), []
    watch = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda *given: seen.append(given[2])
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=8, accelerator="cpu", callbacks=[watch], **quiet)
    data = SpeechDataModule(model, manifest, batch_duration=4)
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
    lessons = SpeechDataModule(nemo_like.load(taught), manifest).replay.labels
    spoken = [(number, lesson) for number, lesson in enumerate(lessons) if lesson.spans]
    assert {lesson.language for _, lesson in spoken} > {"en"}
    for number, lesson in spoken:
        ids, log_probs = (tensor[0] for tensor in lessons.targets([number]))
        weights = log_probs.float().exp()
        assert weights[ids == lesson.tokens[lesson.first_target]].sum() > 0.39 and weights.sum() < 1.01


def test_a_model_that_can_label_nothing_trains_with_a_warning(model, manifest, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(teacher._Teacher, "_is_sound", lambda *_: False)
    assert SpeechDataModule(model, manifest).replay is None and "nothing is replayed" in caplog.text


@pytest.mark.parametrize(
    "recipe", ["model=canary_tiny model.pretrained=null", "recipe=short_window", "recipe=plain"]
)
def test_some_runs_keep_nothing(recipe):
    own = compose_settings("model.pretrained=m", "data.train=t", "out=o", *recipe.split())
    assert (own.data.replay, own.data.style, own.data.join_share) == ("none", "as_written", 0)
    assert (own.model.blend, own.validation.guard) == (1, False)


def test_a_run_takes_the_first_blend_that_loses_nothing_and_warns_if_there_is_none(
    default_run, taught, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(blend, "preferred_alpha", lambda *_: 1.0)
    monkeypatch.setattr(blend, "has_learnt", lambda *_: True)
    measure = retention.RetentionSuite.measure

    def losing(*points):
        losses = ({"joined": own} if own else {} for own in points)
        monkeypatch.setattr(
            retention.RetentionSuite,
            "measure",
            lambda *given: Retention(measure(*given).entries, next(losses)),
        )

    losing(9, 5, 0)
    report = default_run()
    assert (report["blend"]["share"], report["worse_at"]) == (0.7, [])
    assert "Warning" not in capsys.readouterr().out
    start, trained, kept = (
        m.network.decoder.embedding
        for m in (nemo_like.load(taught), last(tmp_path / "run"), nemo_like.load(tmp_path / "run"))
    )
    assert_close(kept - start, 0.7 * (trained - start), 1e-3)
    losing(9, 5, 7, 8, 9)
    assert default_run(out="other")["blend"]["share"] == 0.85
    assert "clearly worse than the starting one at your clips joined" in capsys.readouterr().out
    losing(9)
    assert default_run("recipe=plain", out="plain")["worse_at"] == ["joined"]


@pytest.mark.parametrize(
    ("losses", "start", "share"),
    [
        ([0.093, 0.096, 0.109, 0.136, 0.2], 0.89, 0.7),
        ([1.0, 1.02, 1.06, 1.11, 1.2], 1.48, 0.7),
        ([0.5, 0.4, 0.35, 0.34, 0.6], 2.0, 0.55),
        ([0.1, 0.2, 0.1, 0.1, 0.1], 2.0, 1.0),
        ([None] * 5, None, 1.0),
    ],
)
def test_the_share_is_the_smallest_that_costs_little_loss(losses, start, share):
    assert blend.preferred_alpha(dict(zip(ALPHAS, losses, strict=True)).get, start) == share


def test_a_later_step_with_a_lower_loss_wins_unless_its_rate_is_worse_beyond_chance():
    def chosen(wer, loss):
        best = {"step": 1, "wer": 33, "wer_interval": [23, 43], "loss": 1.0}
        return blend.preferred_step(
            [{"step": 0, "wer": 46}, best, {"step": 2, "wer": wer, "loss": loss}], best, "wer"
        )

    assert (chosen(34, 0.9), chosen(34, 1.1), chosen(40, 0.9)) == (2, 1, 1)


def test_a_blend_that_writes_digits_for_words_has_not_learnt_though_the_normaliser_hides_it():
    before, best = {"wer": 60, "written_wer": 20}, {"wer": 1, "written_wer": 1}
    assert blend.has_learnt({"wer": 1, "written_wer": 2}, before, best, "wer")
    assert not blend.has_learnt({"wer": 1, "written_wer": 5.6}, before, best, "wer")


@given(st.sampled_from(ALPHAS), st.sampled_from(ALPHAS))
def test_only_blends_that_learnt_are_offered(first, least):
    def validate(share):
        return Candidate(1, share, None)

    offered = [c.alpha for c in blend.learnt_blends(validate, ALPHAS, first, lambda c: c.alpha >= least)]
    assert offered == [share for share in ALPHAS if least <= share <= max(first, least)]


@pytest.mark.parametrize(
    ("after", "is_clear"),
    [([2] * 24, True), ([1] * 22 + [2, 3], False), ([0, 2] * 10 + [3] * 4, False), ([1] * 23 + [400], True)],
)
def test_a_loss_is_clear_if_it_is_more_than_chance(after, is_clear):
    counts = [{str(n): (errors, 20) for n, errors in enumerate(own)} for own in ([1] * 24, after)]
    assert (0 < clear_rise(*counts, 1.0) <= 5) == is_clear


def test_a_processor_validates_in_fp32(default_run, monkeypatch):
    precisions, prepare = set(), transcribe.prepare
    monkeypatch.setattr(transcribe, "prepare", lambda *given: precisions.add(given[1]) or prepare(*given))
    default_run("trainer.precision=bf16-mixed", "trainer.max_steps=1")
    assert precisions == {"fp32"}


def test_a_resumed_run_inherits_what_it_learns_with_and_nothing_else(train, tmp_path):
    own = ["seed=3", "data.gain_db=6", "trainer.accumulate_grad_batches=2", "trainer.max_steps=null"]
    first = train(*own, "trainer.max_epochs=1", "trainer.max_time=00:01:00:00", "validation.patience=9")
    folder = tmp_path / "run"
    assert nemo_like.train(out=folder) == first
    assert nemo_like.train("trainer.max_steps=9", out=folder)["steps"] == 9 > first["steps"]
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    assert (stored["seed"], stored["data"]["gain_db"], stored["data"]["replay"]) == (3, 6, "none")
    assert stored["trainer"]["accumulate_grad_batches"] == 2
    assert "max_time" not in stored["trainer"] and stored["validation"]["patience"] is None
    record = json.loads((folder / "run.json").read_text())
    for change, named in (("seed=0", "seed was 3"), ("recipe=lora", "model.lora.rank was null")):
        with pytest.raises(InputError, match=named):
            nemo_like.train(change, out=folder)
    assert json.loads((folder / "run.json").read_text()) == record
