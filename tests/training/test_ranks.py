"""Several real processes, on gloo. `make check-ranks` runs the slow ones too."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

import nemo_like
from tests.helpers import (
    SMALL_CANARY,
    make_rows,
    read_metrics,
    same_weights,
    sound,
    write_rows,
    write_wav,
)
from tests.training.jobs import PATIENCE_SECONDS, Job, free_port, wait_for
from tests.training.runs import last

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and process groups")


@pytest.fixture
def corpus(tmp_path):
    rows = [row | {"clip": index} for index, row in enumerate(make_rows(tmp_path / "data", 43))]
    return write_rows(tmp_path / "data/train.jsonl", rows[:40]), write_rows(
        tmp_path / "data/val.jsonl", rows[40:]
    )


@pytest.fixture
def common(tiny, corpus):
    return [
        *(f"model.pretrained={tiny}", f"data.train={corpus[0]}", f"data.val={corpus[1]}", "optim.lr=1e-3"),
        *(
            "data.batch_duration=3.5",
            "trainer.accelerator=cpu",
            "trainer.precision=32",
            "model.decode_window=fit",
            "recipe=plain",
        ),
    ]


def largest_gap(first, second):
    pairs = zip(first.network.parameters(), second.network.parameters(), strict=True)
    return max(float((ours - theirs).detach().abs().max()) for ours, theirs in pairs)


def test_accumulation_ddp_and_fsdp_agree_when_a_batch_is_lost(common, corpus, tiny, tmp_path):
    # The longest row is alone in its batch, and does not load.
    write_wav(tmp_path / "data/0.wav", sound(3) * float("nan"))
    common += ["trainer.max_epochs=2", "trainer.val_check_interval=1000"]
    one = nemo_like.train(common, "trainer.accumulate_grad_batches=2", out=tmp_path / "one")
    assert one["steps"] > 10 and largest_gap(last(tmp_path / "one"), nemo_like.load(tiny)) > 1e-3
    for preset in ("ddp", "fsdp"):
        options = [f"trainer={preset}", "model.activation_checkpointing=true", f"out={tmp_path / preset}"]
        job = Job(2, common + options, tmp_path / f"{preset}.trace").finish()
        assert largest_gap(last(tmp_path / "one"), last(tmp_path / preset)) < 1e-5
        # AdamW would hide a gradient of the wrong scale.
        for ours, theirs in zip(*(read_metrics(tmp_path / name) for name in ("one", preset)), strict=True):
            for name in ("train_loss", "grad_norm"):
                assert float(ours[name] or 0) == pytest.approx(float(theirs[name] or 0), rel=1e-4)
        steps = [[event["step"] for event in job.events("seed") if event["rank"] == rank] for rank in (0, 1)]
        assert steps[0] == steps[1] == list(range(1, one["steps"] + 1))
        report = json.loads((tmp_path / preset / "report.json").read_text())
        assert report["skipped"] == one["skipped"] and len(one["skipped"]["data.train"]) == 1
        # One batch of three rows, so the second rank validates nothing.
        assert report["validation"]["last"]["num_utterances"] == 3
        assert report["validation"]["last"]["loss"] == pytest.approx(
            one["validation"]["last"]["loss"], rel=1e-4
        )


def test_a_sharded_run_continues_unsharded_and_sharded_again(common, tmp_path):
    common += ["trainer.max_steps=9", f"out={tmp_path / 'run'}"]
    nemo_like.train(common, "trainer.accumulate_grad_batches=2", out=tmp_path / "one")
    assert Job(2, [*common, "trainer=fsdp"], tmp_path / "a", (0, 3, signal.SIGTERM)).wait() == [143, 143]
    options = [*common, "trainer.accumulate_grad_batches=2"]
    assert Job(1, options, tmp_path / "b", (0, 6, signal.SIGINT)).wait() == [130]
    assert "Continuing from step 6" in Job(2, [*common, "trainer=fsdp"], tmp_path / "c").finish().log
    assert largest_gap(last(tmp_path / "one"), last(tmp_path / "run")) < 1e-5


def test_adapters_and_replay_agree_on_any_ranks(common, taught, general, tmp_path):
    common += [
        f"model.pretrained={taught}",
        "recipe=[adapt,lora]",
        "model.lora.rank=2",
        f"data.replay={general}",
    ]
    common += [
        "model.decode_window=auto",
        "model.blend=0.5",
        "trainer.limit_train_batches=0.5",
        "trainer.max_epochs=1",
    ]
    nemo_like.train(common, "trainer.accumulate_grad_batches=2", out=tmp_path / "one")
    assert int(read_metrics(tmp_path / "one")[-1]["batches"]) % 2, "the last step must have a filler"
    assert largest_gap(last(tmp_path / "one"), nemo_like.load(taught)) > 1e-4
    for preset in ("ddp", "fsdp"):
        options = [f"trainer={preset}", "model.activation_checkpointing=true", f"out={tmp_path / preset}"]
        Job(2, common + options, tmp_path / f"{preset}.trace").finish()
        assert largest_gap(last(tmp_path / "one"), last(tmp_path / preset)) < 1e-5


@pytest.mark.slow
def test_all_ranks_split_a_batch_that_one_cannot_hold_and_fewer_ranks_keep_the_split(common, tmp_path):
    common += ["data.batch_duration=null", f"out={tmp_path / 'run'}"]
    card = ["data.probe_memory=true", "callbacks.card._target_=tests.training.jobs.SmallSecondCard"]
    job = Job(2, [*common, *card, "trainer=ddp", "trainer.max_steps=1"], tmp_path / "trace").finish()
    assert job.log.count("the run takes data.batch_duration=15 trainer.accumulate_grad_batches=2") == 1
    nemo_like.train(common, "trainer.max_steps=2")
    assert "accumulate_grad_batches: 2" in (tmp_path / "run/config.yaml").read_text()


def test_a_model_with_batch_norm_trains_sharded(corpus, tmp_path):
    options = [*SMALL_CANARY, f"data.train={corpus[0]}", "data.batch_duration=5", "trainer.accelerator=cpu"]
    options += ["trainer.max_epochs=2", "trainer.precision=32", "data.probe_memory=true"]
    for preset in ("ddp", "fsdp"):
        Job(
            2, [*options, f"trainer={preset}", f"out={tmp_path / preset}"], tmp_path / f"{preset}.trace"
        ).finish()
    ours, theirs = (last(tmp_path / preset).network.state_dict() for preset in ("ddp", "fsdp"))
    for name in ours.keys() - {name for name in ours if name.endswith("num_batches_tracked")}:
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("num_kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_with_the_same_bits(corpus, tmp_path, num_kills):
    write_wav(tmp_path / "noise/hum.wav", sound(3, seed=9))
    num_steps = 5 * num_kills
    options = [
        *(*SMALL_CANARY, f"data.train={corpus[0]}", "data.batch_duration=2.5", "data.num_workers=1"),
        *(
            f"data.noise={tmp_path / 'noise'}",
            "data.reverb_share=0.3",
            "data.telephone_share=0.3",
            "data.gain_db=6",
        ),
        *("data.token_splitting=0.2", "trainer=ddp", "trainer.accelerator=cpu", "checkpoint.every_n_steps=2"),
        *(f"trainer.max_steps={num_steps}", "trainer.val_check_interval=7", "validation.metric=loss"),
    ]
    Job(2, [*options, f"out={tmp_path / 'unbroken'}"], tmp_path / "unbroken.trace").finish()
    generator = random.Random(0)
    for number, step in enumerate(sorted(generator.sample(range(1, num_steps - 5), num_kills))):
        job = Job(2, [*options, f"out={tmp_path / 'run'}"], tmp_path / f"{number}.trace")
        if number % 5 == 3:  # While it starts.
            time.sleep(generator.uniform(0, 0.5))
            job.kill()
        else:
            wait_for(lambda job=job, step=step: any(event["step"] >= step for event in job.events("seed")))
            time.sleep(generator.uniform(0, 0.05))
            job.kill(generator.choice([[0], [1], [0, 1]]))
        assert 0 not in job.wait(), job.log
    Job(2, [*options, f"out={tmp_path / 'run'}"], tmp_path / "last.trace").finish()
    folders = [tmp_path / "run", tmp_path / "unbroken"]
    assert same_weights(*map(last, folders)) and same_weights(*map(nemo_like.load, folders))
    assert read_metrics(folders[0]) == read_metrics(folders[1])
    assert {p.relative_to(folders[0]) for p in folders[0].rglob("*")} == {
        p.relative_to(folders[1]) for p in folders[1].rglob("*")
    }


@pytest.mark.parametrize("kind", [pytest.param("manifest", marks=pytest.mark.slow), "shar"])
def test_a_run_moved_from_two_ranks_to_one_to_three_consumes_the_same_batches(common, corpus, tmp_path, kind):
    data = corpus[0]
    if kind == "shar":
        nemo_like.shard(corpus[0], data := tmp_path / "data/shar")
    common += [f"data.train={data}", "trainer.max_steps=17", "trainer.val_check_interval=6", "trainer=ddp"]
    unbroken = Job(2, [*common, f"out={tmp_path / 'unbroken'}"], tmp_path / "unbroken.trace").finish()

    jobs = [
        Job(2, [*common, f"out={tmp_path / 'run'}"], tmp_path / "two", (1, 4, signal.SIGUSR1), slurm=True)
    ]
    assert jobs[0].wait() == [128 + signal.SIGUSR1] * 2
    moved = tmp_path / "elsewhere"
    shutil.move(tmp_path / "data", moved), shutil.move(tmp_path / "run", moved / "run")
    common += [f"data.train={moved / data.name}", f"data.val={moved / 'val.jsonl'}", f"out={moved / 'run'}"]
    jobs.append(Job(1, [*common, "data.num_workers=2"], tmp_path / "one", (0, 15, signal.SIGTERM)))
    assert jobs[1].wait() == [143], jobs[1].log
    jobs.append(Job(3, common, tmp_path / "three").finish())

    def batches(*jobs):
        return sorted(
            (event["seed"], event["rows"]) for job in jobs for event in job.events("seed") if event["rows"]
        )

    assert batches(*jobs) == batches(unbroken) and len(batches(unbroken)) > 30
    for job in (jobs[0], jobs[2]):
        for rank in range(len(job.processes)):
            loaded = [event["loaded"] for event in job.events("loaded") if event["rank"] == rank]
            trained = [row for event in job.events("seed") if event["rank"] == rank for row in event["rows"]]
            # A stopped rank has read one batch of its own ahead. Rows from 40 on are for validation.
            loaded = [row for row in loaded if row < 40]
            assert loaded[: len(trained)] == trained and len(loaded) - len(trained) <= 3 * (job is jobs[0])

    def rates(folder):
        return {row["batches"]: row["lr"] for row in read_metrics(folder) if row["train_loss"]}

    # A row has the rate of the step that ends at its count, so compare the steps that follow a common count.
    def rate_after(folder):
        counts, values = zip(*rates(folder).items(), strict=True)
        return dict(zip(counts, values[1:], strict=False))

    ours, theirs = rate_after(moved / "run"), rate_after(tmp_path / "unbroken")
    assert len(shared := ours.keys() & theirs.keys()) > 8 and all(
        ours[count] == theirs[count] for count in shared
    )
    validated = [
        [int(r["batches"]) for r in read_metrics(f) if r["val_wer"]]
        for f in (moved / "run", tmp_path / "unbroken")
    ]
    assert all(0 <= late - due < 3 for late, due in zip(*validated, strict=True))


def test_a_second_run_is_kept_out_until_the_first_is_killed(common, tmp_path):
    common += ["trainer.max_steps=40", "checkpoint.every_n_steps=1", f"out={tmp_path / 'run'}"]
    first = Job(1, common, tmp_path / "first", (0, 3, signal.SIGSTOP))
    wait_for(lambda: psutil.Process(first.processes[0].pid).status() == psutil.STATUS_STOPPED)
    with pytest.raises(
        nemo_like.InputError, match=f"Another run is writing .*process {first.processes[0].pid}"
    ):
        nemo_like.train(common)
    first.kill(), first.wait()
    assert nemo_like.train(common)["steps"] == 40


def command(launcher, arguments, log):
    environment = dict(os.environ, OMP_NUM_THREADS="1")
    words = [sys.executable, *launcher, "-m", "nemo_like", "train", *map(str, arguments)]
    return subprocess.Popen(words, env=environment, stdout=log, stderr=log)


def has_trained(folder):
    return (folder / "metrics.csv").exists() and "train_loss" in (folder / "metrics.csv").read_text()


def test_ranks_that_the_command_starts_itself_stop_together(common, tmp_path):
    options = [
        *common,
        "trainer=ddp",
        "trainer.devices=2",
        "trainer.max_steps=100000",
        f"out={tmp_path / 'run'}",
    ]
    with (tmp_path / "log").open("w") as log:
        first = command([], options, log)
        try:
            wait_for(lambda: has_trained(tmp_path / "run") or first.poll() is not None)
            [second] = psutil.Process(first.pid).children()
            second.terminate()
            assert first.wait(PATIENCE_SECONDS) == 143
        finally:
            first.kill()
    assert (tmp_path / "log").read_text().count("with a checkpoint") == 1
    assert not same_weights(last(tmp_path / "run"), nemo_like.load(tmp_path / "run"))


# `train`, with a teacher that notes each batch that it labels, and holds it until both ranks have one.
WAITING_TEACHER = """
import os, pathlib, sys, time
from nemo_like.cli import main
from nemo_like.training.distill import teacher

label_batch, notes = teacher._Teacher._label_batch, pathlib.Path(__file__).parent

def noted(self, requests, contexts):
    with (notes / f"{os.getpid()}.batches").open("a") as file:
        print([(request.example.seconds, request.audio.sum()) for request in requests], file=file)
    while len(list(notes.glob("*.batches"))) < 2:
        time.sleep(0.01)
    return label_batch(self, requests, contexts)

teacher._Teacher._label_batch, teacher._Teacher._batch_size = noted, lambda *_: 2
teacher._Teacher._try_sampled_window = lambda *_: None  # One task, which only one rank could take.
sys.exit(main(sys.argv[1:]))
"""


def test_ranks_that_the_command_starts_itself_divide_the_labelling(common, taught, general, tmp_path):
    (tmp_path / "train.py").write_text(WAITING_TEACHER)
    common += [f"model.pretrained={taught}", f"data.replay={general}"]
    common += ["trainer=ddp", "trainer.devices=2", "trainer.max_steps=1", f"out={tmp_path / 'run'}"]
    environment = dict(os.environ, OMP_NUM_THREADS="1", NEMO_LIKE_CACHE=str(tmp_path / "cache"))
    words = [sys.executable, tmp_path / "train.py", "train", *common]
    with subprocess.Popen(words, env=environment, start_new_session=True) as first:
        try:
            assert first.wait(PATIENCE_SECONDS) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(first.pid, signal.SIGKILL)
    one, other = (set(path.read_text().splitlines()) for path in tmp_path.glob("*.batches"))
    assert one and other and not one & other


@pytest.mark.slow
def test_two_torchrun_nodes_train_validate_and_stop_on_a_signal_to_one(common, tmp_path):
    options = [*common, "trainer=ddp", "trainer.max_steps=100000", "trainer.val_check_interval=5"]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    launcher.append(f"--master-port={free_port()}")
    folder = tmp_path / "run"
    with (tmp_path / "log").open("w") as log:
        nodes = [
            command([*launcher, f"--node-rank={rank}"], [*options, f"out={folder}"], log) for rank in (0, 1)
        ]
        try:
            wait_for(lambda: (folder / "checkpoints/last.ckpt").exists() or nodes[0].poll() is not None)
            [second] = psutil.Process(nodes[1].pid).children()
            second.terminate()
            assert all(node.wait(PATIENCE_SECONDS) != 0 for node in nodes)
        finally:
            for node in nodes:
                node.terminate()
    checkpoint = torch.load(folder / "checkpoints/last.ckpt")
    rows = read_metrics(folder)
    assert checkpoint["global_step"] == int(rows[-1]["step"]) >= 5
    assert checkpoint["callbacks"]["KeepBest"]["history"][1]["num_utterances"] == 3
    assert [row["batches"] for row in rows if row["step"] == "1"] == ["2"]
    assert "with a checkpoint" in (tmp_path / "log").read_text()
