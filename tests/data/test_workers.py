"""Loader workers that are fresh processes, as on macOS and Windows."""

import multiprocessing
import os
import runpy
import signal
import tarfile
import threading

import nbformat
import pyarrow
import pyarrow.parquet
import pytest
from nbclient import NotebookClient

import nemo_like
from nemo_like.data import index, workers
from tests.helpers import ROOT, SMALL_CANARY, make_rows, read_metrics, same_weights, write_rows
from tests.training.runs import last

# It has no main guard, and its source holds what cannot be pickled.
PROGRAM = """
import sqlite3
import nemo_like

with open("starts", "a") as file:
    file.write("x")
database = sqlite3.connect(":memory:", check_same_thread=False)

@nemo_like.register_source("workers_listing")
class Listing(nemo_like.Source):
    def rows(self, shard):
        for number in range(6):
            [[text]] = database.execute("SELECT 'yes'")
            yield {"audio": f"own/{number}.wav", "text": text, "lang": "en"}

@nemo_like.register_prompt_format("workers_prompt")
class Prompt(nemo_like.PromptFormat):
    special_tokens = ("<|own|>",)
    def encode(self, slots):
        return [self.tokenizer.token_id(token) for token in self.special_tokens]

def train(out, *more):
    return nemo_like.train(*SETTINGS, *more, out=out)

train("spawned", "data.num_workers=1")
train("alone")
"""


@pytest.fixture(params=["spawn"])
def start_method(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def sources_of_each_kind(folder):
    """But for the Hub's, whose rows are those of Parquet."""
    names = ("own", "manifest", "table", "folder", "kaldi", "parquet", "tarred", "shar")
    rows = {name: make_rows(folder / name, 6, seconds=0.4 + 0.002 * n) for n, name in enumerate(names)}
    pairs = [(row["audio_filepath"], row["text"]) for row in rows["own"]]
    for name in ("manifest", "shar"):
        write_rows(folder / name / "rows.jsonl", rows[name])
    nemo_like.shard(folder / "shar/rows.jsonl", folder / "packed")
    write_rows(folder / "table/rows.csv", ["audio,text", *map(",".join, pairs)])
    write_rows(folder / "kaldi/wav.scp", [f"{file} {folder / 'kaldi' / file}" for file, _ in pairs])
    write_rows(folder / "kaldi/text", map(" ".join, pairs))
    embedded = [{"audio": (folder / "parquet" / file).read_bytes(), "text": text} for file, text in pairs]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(embedded), folder / "rows.parquet")
    (folder / "tars").mkdir()
    write_rows(folder / "tars/tarred_audio_manifest.json", rows["tarred"])
    with tarfile.open(folder / "tars/audio_0.tar", "w") as tar:
        for file, text in pairs:
            tar.add(folder / "tarred" / file, file)
            (folder / "folder" / file).with_suffix(".txt").write_text(text)
    (folder / "own.list").touch()
    ours = ["manifest/rows.jsonl", "table/rows.csv", "folder", "kaldi", "rows.parquet", "tars", "packed"]
    return [*ours, {"path": "own.list", "kind": "workers_listing"}]


def program_in(folder):
    settings = {"data.train": sources_of_each_kind(folder), "data.language": "en", "data.batch_duration": 16}
    settings |= {"model.prompt": "workers_prompt", "trainer.max_steps": 3, "trainer.accelerator": "cpu"}
    return f"SETTINGS = {SMALL_CANARY!r}, {settings!r}\n" + PROGRAM


def assert_the_workers_changed_nothing(folder):
    assert (folder / "starts").read_text() == "x"
    spawned, alone = (read_metrics(folder / name) for name in ("spawned", "alone"))
    assert spawned == alone and any(row["train_loss"] for row in spawned)


def test_a_script_with_no_main_guard_and_parts_of_its_own(tmp_path, monkeypatch, start_method):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(index, "MAX_ROWS_IN_MEMORY", 4)
    (tmp_path / "script.py").write_text(program_in(tmp_path))
    runpy.run_path("script.py", run_name="__main__")
    assert_the_workers_changed_nothing(tmp_path)


@pytest.mark.slow
def test_a_notebook_with_parts_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cells = ["import multiprocessing; multiprocessing.set_start_method('spawn')", program_in(tmp_path)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert_the_workers_changed_nothing(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["forkserver"], indirect=True)
def test_replay_a_stream_and_a_signal_to_every_process(taught, manifest, tmp_path, monkeypatch, start_method):
    rows = make_rows(tmp_path / "tarred", 12, seconds=0.41)
    write_rows(tmp_path / "tarred/tarred_audio_manifest.json", rows)
    with tarfile.open(tmp_path / "tarred/audio_0.tar.gz", "w:gz") as tar:
        for row in rows:
            tar.add(tmp_path / "tarred" / row["audio_filepath"], row["audio_filepath"])
    make_rows(tmp_path / "general", 12, seconds=0.42)
    settings = {"model.pretrained": taught, "data.train": tmp_path / "tarred/audio_0.tar.gz"}
    settings |= {"data.val": manifest, "data.replay": tmp_path / "general", "data.batch_duration": 12}
    settings |= {"trainer.max_steps": 8, "trainer.precision": 32, "optim.lr": 1e-3}
    nemo_like.train(settings, out=tmp_path / "alone")
    step = nemo_like.SpeechModule.training_step

    def signalling(module, batch, index):
        children = multiprocessing.active_children()
        assert batch.replayed is not None and len(children) == 2
        for child in children:
            for number in (signal.SIGINT, signal.SIGUSR1):
                os.kill(child.pid, number)
        return step(module, batch, index)

    monkeypatch.setattr(nemo_like.SpeechModule, "training_step", signalling)
    nemo_like.train(settings, "data.num_workers=1", out=tmp_path / "spawned")
    assert same_weights(last(tmp_path / "alone"), last(tmp_path / "spawned"))


def test_what_cannot_be_sent_to_a_worker_is_explained(start_method):
    with pytest.raises(nemo_like.InputError, match=r"cannot pickle.*data.num_workers=0"):
        workers.for_workers([threading.Lock()])


def test_a_worker_outlives_ctrl_c_where_a_signal_has_no_sender(monkeypatch):
    handlers = {}
    monkeypatch.delattr(signal, "sigwaitinfo", raising=False)
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(workers.gc, "freeze", lambda: None)
    workers.start_worker(0)
    assert handlers[signal.SIGINT] == signal.SIG_IGN and signal.SIGTERM not in handlers
