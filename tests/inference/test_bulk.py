import json
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from filelock import FileLock
from lhotse import CutSet

import nemo_like
from nemo_like import InputError, Transcript, logging
from nemo_like.data.sources import read_rows
from nemo_like.inference import inputs, transcribe
from nemo_like.inference.bulk import Journal
from tests.helpers import read_jsonl, sound, write_rows, write_wav

LENGTHS = [0.5, 1.9, 100, 0.7, 1.2, 1.5, 0.3, 1.0, 1.7, 0.9]
OPTIONS = {"batch_size": 2, "vad": False, "timestamps": "word"}


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("bulk")
    rows = [
        {"audio_filepath": write_wav(folder / f"{i}.wav", sound(s, i)).name} for i, s in enumerate(LENGTHS)
    ]
    manifest = write_rows(folder / "m.jsonl", [*rows, {"audio_filepath": "gone.wav"}])
    model = nemo_like.load(tiny, device="cpu")
    model.window = "fit"
    model.network.decoder.embedding.data[model.tokenizer.eos_id] *= 4  # So that most texts end.
    model.save(folder / "model")
    expected = nemo_like.transcribe(model, manifest, **OPTIONS)
    assert len({result.get("pred_text") for result in expected}) > 4
    return model, manifest, expected


def texts(results):
    return [result.get("pred_text") for result in results]


class Killed(BaseException):
    pass


def kill(done):
    if any("pred_text" in result for result in done.values()):
        raise Killed


def test_results_keep_input_order_and_each_comes_once_as_its_batch_ends(job):
    model, manifest, expected = job
    batches = []
    figures = nemo_like.transcribe(model, manifest, on_batch=batches.append, **OPTIONS).statistics
    assert [list(batch) for batch in batches] == [[10], [2], [1, 8], [4, 5], [7, 9], [0, 3], [6]]
    assert [result for _, result in sorted(item for batch in batches for item in batch.items())] == expected
    assert (figures["num_batches"], figures["final_batch_size"], figures["num_failed"]) == (7, 2, 1)
    assert figures["num_ended_naturally"] + figures["num_at_token_limit"] == 10
    cut = [f"{manifest} row {n}" for n, result in enumerate(expected, start=1) if result.get("truncated")]
    assert figures["first_at_token_limit"] == cut and figures["num_generated_tokens"] > 13
    assert figures["audio_seconds"] == pytest.approx(sum(LENGTHS))
    assert figures["audio_seconds"] + 3 == pytest.approx(figures["real_input_seconds"])
    assert figures["real_input_seconds"] < figures["padded_input_seconds"]


def test_the_token_budget_limits_a_batch(job):
    model, manifest, _ = job
    results = nemo_like.transcribe(model, manifest, vad=False, batch_tokens=3 * model.max_tokens)
    assert results.statistics["num_batches"] == 5


def test_a_job_killed_five_times_ends_as_an_unbroken_one(job, tmp_path):
    model, manifest, expected = job
    out, log = tmp_path / "out.jsonl", tmp_path / "out.jsonl.partial/rank0.jsonl"
    # Each run is a fork, to spare the imports, and is killed in its second batch.
    script = f"""
import os, signal, nemo_like
from nemo_like.inference import transcribe
model, decode, calls = nemo_like.load({str(manifest.parent / "model")!r}), transcribe.BatchDecoder._decode, []
def dying(self, batch):
    if calls:
        os.kill(os.getpid(), signal.SIGKILL)
    calls.append(1)
    return decode(self, batch)
transcribe.BatchDecoder._decode = dying
for _ in range(5):
    if not os.fork():
        nemo_like.transcribe(model, {str(manifest)!r}, output={str(out)!r}, **{OPTIONS!r})
    print(os.wait()[1], flush=True)
    with open({str(log)!r}, "a") as file:
        file.write('\\n{{"finished": {{"torn')
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout.split() == [str(int(signal.SIGKILL))] * 5 and not out.exists(), done.stderr
    results = nemo_like.transcribe(model, manifest, output=out, **OPTIONS)
    assert texts(results) == texts(expected) and read_jsonl(out) == results
    assert [len(result.get("segments", ())) for result in results] == [
        len(r.get("segments", ())) for r in expected
    ]
    assert (results.statistics["num_resumed"], results.statistics["num_batches"]) == (7, 2)
    assert list(tmp_path.iterdir()) == [out]


def test_a_job_continues_only_as_it_began(job, tmp_path, tiny):
    model, manifest, expected = job
    out = tmp_path / "out.jsonl"
    with pytest.raises(Killed):
        nemo_like.transcribe(model, manifest, output=out, on_batch=kill, **OPTIONS)
    for other, change, message in (
        (tiny, {}, "another model"),
        (model, {"beam": 2}, "beam was 1"),
        (model, {"language": "de"}, "source_lang was None"),
        (model, {"hotwords": ["x"]}, "hotwords"),
    ):
        with pytest.raises(InputError, match=message):
            nemo_like.transcribe(other, manifest, output=out, **OPTIONS | change)
    with FileLock(tmp_path / "out.jsonl.partial/rank0.lock"), pytest.raises(InputError, match="Another job"):
        nemo_like.transcribe(model, manifest, output=out, **OPTIONS)
    results = nemo_like.transcribe(model, manifest, output=out, **OPTIONS | {"batch_size": 5})
    assert (
        results[2] == expected[2]
        and texts(results) == texts(expected)
        and results.statistics["num_resumed"] == 1
    )


def test_a_file_that_changed_is_transcribed_again(job, tmp_path):
    path, out = write_wav(tmp_path / "a.wav", sound(1, 1)), tmp_path / "out.txt"
    with pytest.raises(Killed):
        nemo_like.transcribe(job[0], path, output=out, on_batch=kill)
    assert len(Journal(tmp_path / "out.txt.partial", None).finished) == 1
    write_wav(path, sound(1, 2))
    assert nemo_like.transcribe(job[0], path, output=out).statistics["num_resumed"] == 0


def test_a_source_given_another_language_is_transcribed_again(job, tmp_path):
    path, out = write_wav(tmp_path / "a.wav", sound(1, 1)), tmp_path / "out.txt"
    with pytest.raises(Killed):
        nemo_like.transcribe(job[0], {"path": path, "language": "de"}, output=out, on_batch=kill)
    [result] = nemo_like.transcribe(job[0], {"path": path, "language": "en"}, output=out)
    assert result["language"] == "en"


@pytest.mark.parametrize(
    ("room", "part", "error"),
    [
        (1, "encoder", MemoryError()),
        (3, "decoder", torch.OutOfMemoryError()),
        (5, "encoder", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
    ],
)
def test_running_out_of_memory_loses_and_doubles_nothing(job, room, part, error):
    model, manifest, expected = job
    attempts, seen = [], []

    def scarce(module, arguments):
        assert all(attempt() is None for attempt in attempts), "a failed attempt's tensors are still held"
        if len(arguments[0]) > room and not is_beam(arguments):
            attempts.append(weakref.ref(arguments[0]))
            raise type(error)(*error.args)

    def is_beam(arguments):
        return part == "decoder" and len(arguments[0]) != len(arguments[1].keys[0])

    with getattr(model.network, part).register_forward_pre_hook(scarce):
        results = nemo_like.transcribe(model, manifest, on_batch=seen.extend, **OPTIONS | {"batch_size": 8})
    assert texts(results) == texts(expected) and sorted(seen) == list(range(11))
    assert room // 2 < results.statistics["final_batch_size"] <= room
    assert results.statistics["num_out_of_memory_retries"] == len(attempts) > 0


def test_a_row_that_never_fits_fails_alone_and_other_errors_are_raised(job):
    model, manifest, expected = job

    def scarce(module, arguments):
        if arguments[0].shape[-1] > 1000:
            raise error

    with model.network.encoder.register_forward_pre_hook(scarce):
        error = torch.OutOfMemoryError()
        results = nemo_like.transcribe(model, manifest, **OPTIONS)
        assert "row 3: it does not fit into memory" in results[2]["error"]
        assert texts(results[:2] + results[3:]) == texts(expected[:2] + expected[3:])
        error = RuntimeError("a bug")
        with pytest.raises(RuntimeError, match="a bug"):
            nemo_like.transcribe(model, manifest, **OPTIONS)


def test_two_ranks_share_the_rows_and_write_one_output(job, tmp_path):
    _, manifest, expected = job
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    rows = write_rows(manifest.with_name("good.jsonl"), manifest.read_text().splitlines()[:-1])
    flags = [
        "--no-vad",
        "--output",
        tmp_path / "out.jsonl",
        "--stats",
        tmp_path / "stats.json",
        "--batch-size",
        "1",
    ]
    command = [*launch, "-m", "nemo_like", "transcribe", manifest.parent / "model", rows, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("Wrote 10 transcripts") == 1, done.stderr
    assert texts(read_jsonl(tmp_path / "out.jsonl")) == texts(expected[:-1])
    assert json.loads((tmp_path / "stats.json").read_text())["num_batches"] == 13
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "stats.json"]


@pytest.mark.parametrize("quiet", [False, True])
def test_lines_keep_coming_during_one_long_batch(job, monkeypatch, quiet):
    model, manifest, _ = job
    lines, has_three, encode = [], threading.Event(), transcribe.encode
    monkeypatch.setattr(logging, "_SECONDS_BETWEEN_REPORTS", 0.001)
    monkeypatch.setattr(
        logging, "notice", lambda line: lines.append(line) or (len(lines) > 2 and has_three.set())
    )
    monkeypatch.setattr(transcribe, "encode", lambda *a: (quiet or has_three.wait(60)) and encode(*a))
    nemo_like.transcribe(model, manifest.with_name("0.wav"), quiet=quiet)
    if quiet:
        assert lines == []
    else:
        assert len(lines) > 2 and lines[0].startswith("Transcribing 0/1 rows  0 tokens  0 tokens/s  0:0")
        assert all(line.endswith(" left") and line.isascii() for line in lines)


def test_audio_that_comes_as_bytes_is_not_all_held_in_memory(job, monkeypatch):
    model, manifest, expected = job
    rows = read_rows(manifest, with_text=False)[3:6]
    held = [type(row)(row.where, row.fields, row.cut.move_to_memory(audio_format="wav")) for row in rows]
    monkeypatch.setattr(inputs, "iter_rows", lambda *_, **__: held)
    monkeypatch.setattr(inputs, "_MAX_BYTES_HELD", 50_000)
    assert texts(nemo_like.transcribe(model, "any")) == texts(expected[3:6])
    assert [row.cut.recording.sources[0].type for row in held] == ["memory", "file", "file"]


def test_nothing_that_outlives_the_job_points_to_its_temporary_audio(job, monkeypatch, tmp_path, caplog):
    model, manifest, _ = job
    [row] = read_rows(manifest.with_name("0.wav"), with_text=False)
    cut = row.cut.move_to_memory(audio_format="wav")
    cut.supervisions[0].text = "Some words."
    monkeypatch.setattr(inputs, "_MAX_BYTES_HELD", 0)
    nemo_like.transcribe(model, {"path": CutSet([cut]), "language": "en"})
    assert cut.recording.sources[0].type == "memory"
    monkeypatch.setattr(inputs, "iter_rows", lambda *_, **__: [type(row)(row.where, row.fields, cut)])
    nemo_like.align(model, manifest, tmp_path / "out.jsonl")
    assert "not a file that a manifest can point into" in caplog.text


def test_a_journals_segments_need_no_language():
    segment = {"start": 0.0, "end": 1.0, "text": "a", "confidence": 1.0, "words": []}
    stored = {"text": "a", "language": "en", "truncated": False, "segments": [segment]}
    assert Transcript.from_dict(stored).segments[0].language is None
