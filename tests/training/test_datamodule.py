"""SpeechDataModule: when it reads, and how it mixes, filters, indexes and streams its sources."""

import pickle
from collections import Counter

import lightning
import numpy as np
import psutil
import pytest
from lightning.pytorch.callbacks import LambdaCallback

import nemo_like
from nemo_like import InputError, SpeechDataModule, SpeechModule
from nemo_like.data import index
from nemo_like.data.cuts import leaves, training_texts
from tests.data.sequential import SequentialSource, write_sequential
from tests.helpers import (
    held_out_manifest,
    make_rows,
    plain_data,
    read_jsonl,
    read_metrics,
    same_weights,
    sound,
    write_rows,
    write_wav,
)


@pytest.fixture
def sources(tmp_path):
    small = write_rows(tmp_path / "small.jsonl", make_rows(tmp_path, 4, ["a"]))
    large = write_rows(tmp_path / "large.jsonl", [row | {"text": "b c"} for row in make_rows(tmp_path, 36)])
    return small, large


def texts(batches):
    return [cut.supervisions[0].text for batch in batches for cut in batch.cuts]


def test_nothing_is_read_before_setup_and_nothing_twice(model, manifest, tmp_path):
    later = tmp_path / "later.jsonl"
    data = SpeechDataModule(model, later, replay=None, style="as_written")
    with pytest.raises(InputError, match=r"later\.jsonl does not exist"):
        data.setup("fit")
    manifest.rename(later)
    data.setup("fit")
    later.unlink()
    data.setup("fit")
    assert (len(data.train_rows), len(data.val_rows)) == (19, 1)


@pytest.mark.parametrize(("loader", "num_rows"), [("train", 19), ("val", 1), ("test", 4), ("predict", 4)])
def test_a_loader_needs_no_trainer_and_no_setup(model, manifest, tmp_path, loader, num_rows):
    test = held_out_manifest(tmp_path, 4)
    data = SpeechDataModule(model, manifest, test=test, replay=None, style="as_written", join_share=0)
    assert len(texts(getattr(data, f"{loader}_dataloader")())) == num_rows


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_duraton": 4}, "no setting batch_duraton.*batch_duration"),
        ({"join_share": 2}, r"data\.join_share cannot be 2"),
        ({"language": "xx"}, r"data\.language is 'xx'"),
        ({"seed": -1}, "seed cannot be -1"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(model, settings, message):
    with pytest.raises(InputError, match=message):
        SpeechDataModule(model, "unread.jsonl", **settings)


def test_a_trainer_of_ones_own_resumes_exactly_and_a_new_one_starts_again(tiny, manifest, tmp_path):
    def fit(data, stop_at, checkpoint=None):
        seeds = []

        def note(trainer, module, outputs, batch, _):
            seeds.append(batch.seed)
            trainer.should_stop = trainer.global_step == stop_at

        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        callbacks = [LambdaCallback(on_train_batch_end=note)]
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=9, limit_val_batches=0, callbacks=callbacks, **quiet
        )
        trainer.fit(SpeechModule(nemo_like.load(tiny), window="fit"), data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{stop_at}.ckpt")
        return seeds

    data, fresh = (plain_data(nemo_like.load(tiny), manifest, batch_duration=4) for _ in range(2))
    first, whole = fit(data, 3), fit(data, 9)
    assert first + fit(fresh, 8, tmp_path / "3.ckpt") == whole[:8] and len(set(whole)) == 9


@pytest.mark.parametrize(
    ("weights", "temperature", "share"),
    [((None, None), 1, 0.1), ((None, None), 2, 0.25), ((3, 1), 1, 0.75), ((1, None), 1, 0.5)],
)
def test_sources_are_drawn_by_weight_or_by_size(model, sources, weights, temperature, share):
    listed = [{"path": path, "weight": weight} for path, weight in zip(sources, weights, strict=True)]
    loader = plain_data(
        model, listed, sources[0], temperature=temperature, batch_duration=4
    ).train_dataloader()
    drawn = [text for _ in range(5) for text in texts(loader)]
    assert drawn.count("a") / len(drawn) == pytest.approx(share, abs=0.02) and abs(len(drawn) - 200) < 5


def test_batches_are_bounded_by_tokens_too(model, sources):
    batches = list(
        plain_data(model, sources, sources[0], batch_duration=100, batch_tokens=30).train_dataloader()
    )
    assert (
        24 < max(batch.prompted_transcript.numel() for batch in batches) <= 30 and len(texts(batches)) == 40
    )


def test_each_source_is_reported_and_overlap_is_named(train, sources, tiny, tmp_path, capsys, caplog):
    listed = [{"path": sources[0], "name": "calls", "weight": 1}, {"path": sources[1], "weight": 1}]
    scored = {"data.val": listed, "data.test": listed, "data.screen": False}
    report = train({"data.train": listed}, scored, "trainer.max_steps=-1", "trainer.max_epochs=1")
    for scores in (report["validation"]["before"], report["test"]["before"]):
        assert scores["num_utterances"] == 40
        for name, path in zip(("calls", "large"), sources, strict=True):
            alone = nemo_like.evaluate(tiny, path)
            assert scores["sources"][name] == {key: alone[key] for key in scores["sources"][name]}
    rows = read_metrics(tmp_path / "run")
    assert (
        rows[0]["val_wer/calls"] and 0.3 < np.mean([float(r["share/calls"]) for r in rows if r["lr"]]) < 0.7
    )
    assert "calls" in capsys.readouterr().out and f"40 their audio (first {sources[0]} row 1)" in caplog.text
    with pytest.raises(InputError, match="its sources' weights changed"):
        train({"data.train": [listed[0] | {"weight": 2}, listed[1]]}, scored)


def test_only_what_is_shared_is_warned_of(model, tmp_path, caplog):
    for name, seed in (("a", 1), ("b", 2), ("copy", 1)):
        write_wav(tmp_path / f"{name}.wav", sound(1, seed))
    row = {"audio_filepath": "a.wav", "text": "One.", "speaker": "x", "lang": "en"}
    other = {"audio_filepath": "b.wav", "text": "two", "speaker": "y", "lang": "en"}
    train = write_rows(tmp_path / "train.jsonl", [row])
    for change, shared in (
        ({}, []),
        ({"audio_filepath": "copy.wav"}, ["audio"]),
        ({"text": "one", "speaker": "x"}, ["speaker", "sentence"]),
    ):
        caplog.clear()
        plain_data(model, train, write_rows(tmp_path / "val.jsonl", [other | change]))
        assert [kind for kind in ("audio", "speaker", "sentence") if f"their {kind}" in caplog.text] == shared


def test_filters_leave_rows_out_and_say_so(model, sources, capsys):
    data = plain_data(
        model, sources, sources[0], min_duration=0.42, max_duration=0.56, max_tokens_per_second=8.5
    )
    kept = [cut for batch in data.train_dataloader() for cut in batch.cuts]
    assert {(round(c.duration, 2), c.supervisions[0].text) for c in kept} == {
        *((seconds, "a") for seconds in (0.43, 0.46, 0.49)),
        *((seconds, "b c") for seconds in (0.49, 0.52, 0.55)),
    }
    assert "data.min_duration leaves out 7 rows" in capsys.readouterr().err and not data.train_corpus.skipped
    with pytest.raises(InputError, match="the source small has no usable row"):
        plain_data(model, sources, min_tokens_per_second=6)


def test_a_budget_works_in_a_run_and_with_a_plain_trainer(train, model, sources, tmp_path):
    options = {"data.train": sources[1], "data.val": sources[0], "data.tokens_per_epoch": 50}
    steps = train(options, "trainer.max_steps=-1", "trainer.max_epochs=3")["steps"]
    tokens = Counter()
    for row in read_metrics(tmp_path / "run"):
        tokens[row["epoch"]] += float(row["tokens"] or 0)
    assert all(50 <= tokens[epoch] < 70 for epoch in "012") and not tokens["3"]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, barebones=True)
    trainer.fit(
        SpeechModule(model),
        plain_data(model, sources[1], sources[0], batch_duration=4, tokens_per_epoch=50),
    )
    assert trainer.global_step == steps and trainer.optimizers[0].param_groups[0]["lr"] == 0


@pytest.fixture
def always_index(monkeypatch):
    monkeypatch.setattr(index, "MAX_ROWS_IN_MEMORY", 0)
    monkeypatch.setattr(index, "_RECORDS_PER_CHUNK", 4)
    monkeypatch.setattr(index, "ROWS_PER_CHUNK", 7)


def test_an_indexed_corpus_trains_as_one_in_memory(train, tmp_path, request):
    rows = [
        {"audio_filepath": row["audio_filepath"], "text": row["text"] + " é\u2028"}
        for row in make_rows(tmp_path, 30)
    ]
    options = [
        f"data.train={write_rows(tmp_path / 'm.jsonl', ['{', *rows])}",
        "data.language=de",
        "trainer.max_steps=3",
    ]
    in_memory = train(options, out="memory")
    request.getfixturevalue("always_index")
    measured = {"seconds": 0, "peak_memory_gb": 0}
    assert train(options, "data.num_workers=1") | measured == in_memory | measured
    assert same_weights(
        *(nemo_like.load(tmp_path / out / "checkpoints/last.ckpt") for out in ("memory", "run"))
    )
    assert (tmp_path / "run/run.json").read_text() == (tmp_path / "memory/run.json").read_text()
    saved = (tmp_path / "run/split/train.jsonl").read_text().split("\n")[:-1]
    assert len(saved) == 28 and all('"source_lang": "de"' in line for line in saved)


def test_an_index_is_reused_until_its_manifest_or_audio_changes(
    model, manifest, tmp_path, always_index, monkeypatch
):
    def rows():
        return plain_data(model, manifest).train_corpus

    (tmp_path / "1.wav").rename(tmp_path / "away.wav")
    first = rows()
    assert first.index.key and len(first.skipped) == 1
    assert pickle.loads(pickle.dumps(first.index))[3] == first[3]
    with monkeypatch.context() as patch:
        patch.setattr(index, "_write", None), patch.setattr(type(first), "screen", None)
        assert rows().digests == first.digests
    (tmp_path / "away.wav").rename(tmp_path / "1.wav")
    assert not rows().skipped
    write_wav(tmp_path / "2.wav", sound(2))
    assert rows()[2].cut.duration == 2 and first[2].cut.duration < 1
    write_rows(manifest, read_jsonl(manifest)[:10])
    assert len(rows().usable) == 10


def test_workers_persist_and_open_no_more_files(model, manifest, always_index):
    loader = plain_data(model, manifest, batch_duration=4, num_workers=1).train_dataloader()
    pids, counts = set(), []
    for _ in range(12):
        assert len(texts(loader)) == 19
        [worker] = loader._iterator._workers
        pids.add(worker.pid)
        counts.append(psutil.Process().num_fds() + psutil.Process(worker.pid).num_fds())
    assert len(pids) == 1 and min(counts[-4:]) <= max(counts[:4])


@pytest.fixture
def sequential(tmp_path):
    return write_sequential(tmp_path)


def test_a_sequential_source_needs_validation_data_and_a_budget(
    train, sequential, manifest, tmp_path, capsys
):
    with pytest.raises(InputError, match=r"is sequential.*Set data\.val"):
        train(f"data.train={sequential}")
    options = {
        "data.train": [{"path": sequential, "weight": 3}, manifest],
        "data.val": sequential,
        "data.shuffle_buffer": 40,
        "trainer.max_steps": -1,
    }
    with pytest.raises(InputError, match=r"Set trainer\.max_steps, or data\.tokens_per_epoch"):
        train(options)
    report = train(options, "trainer.max_steps=6")
    assert report["steps"] == 6 and report["num_val_rows"] == 39 and len(report["skipped"]["data.train"]) == 1
    assert "starts at the beginning of a shard" in capsys.readouterr().err
    assert train(options, "trainer.max_steps=9", "data.num_workers=1")["steps"] == 9
    train(options, "data.tokens_per_epoch=60", "trainer.max_epochs=2", out="budget")
    tokens = Counter()
    for row in read_metrics(tmp_path / "budget"):
        tokens[row["epoch"]] += float(row["tokens"] or 0)
    assert all(60 <= tokens[epoch] < 90 for epoch in "01") and not tokens["2"]


def test_a_sequential_source_is_restyled_and_joined_as_it_is_read(model, sequential, manifest, monkeypatch):
    rows = SequentialSource.rows
    monkeypatch.setattr(
        SequentialSource, "rows", lambda *given: (row | {"text": "GO ON"} for row in rows(*given))
    )
    data = nemo_like.SpeechDataModule(
        model, sequential, manifest, replay=None, join_share=1, shuffle_buffer=20
    )
    batch = next(iter(data.train_dataloader()))
    assert len(batch.audio) < len(batch.sources)
    for cut, tokens in zip(batch.cuts, batch.transcript.tolist(), strict=True):
        texts = [text for leaf in leaves(cut) for text in training_texts(leaf)]
        assert model.tokenizer.decode(tokens) == " ".join(texts) and "GO ON" not in texts
