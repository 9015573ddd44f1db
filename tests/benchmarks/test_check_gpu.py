import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.check_gpu import decoding, run
from benchmarks.check_gpu.bench import TOY, Bench, Figure, Skipped
from nemo_like.nn.cpu import quantize
from tests.helpers import ROOT


def test_with_no_card_every_step_passes_at_a_toy_size(tmp_path):
    make = ["make", "check-gpu", f"BIN={Path(sys.executable).parent}", f"JSON={tmp_path}/gpu.json"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(tmp_path / "empty")}
    done = subprocess.run(make, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "says nothing of a card" in done.stdout, done.stdout + done.stderr
    steps = json.loads((tmp_path / "gpu.json").read_text())["steps"]
    assert {name: step["status"] for name, step in steps.items()} == dict.fromkeys(run.STEPS, "ok")


def test_a_fault_in_half_precision_fails_the_comparison(tmp_path, monkeypatch):
    multiply = quantize._CastLinear.forward

    def swap_the_clips_audio(layer, x):
        return multiply(layer, x).roll(int(x.shape[1] > 100), dims=0)

    monkeypatch.setattr(quantize._CastLinear, "forward", swap_the_clips_audio)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # So that it is put back.
    figures = decoding.greedy(Bench(torch.device("cpu"), TOY, tmp_path), tmp_path / "out")
    assert [figure.verdict for figure in figures] == ["ok", "FAILED", "FAILED", "ok"]


def dies(bench, out):
    os._exit(1)


def raises(bench, out):
    yield Figure("first", 1.0, at_most=2)
    raise RuntimeError("CUDA error: an illegal memory access")


def gives_nan(bench, out):
    yield Figure("loss", float("nan"), at_most=2)


def is_skipped(bench, out):
    raise Skipped("This card has no bf16.")


def is_slow(bench, out):
    yield Figure("times as fast", 1.5, at_least=2, is_target=True)


def test_a_failing_step_hides_no_other(tmp_path, monkeypatch):
    steps = {step.__name__: step for step in (dies, raises, gives_nan, is_skipped, is_slow)}
    monkeypatch.setattr(run, "STEPS", steps)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    options = ["--json", str(path := tmp_path / "gpu.json")]
    assert run.main(options) == 1
    found = json.loads(path.read_text())["steps"]
    assert run.main(["is_skipped", "is_slow", *options]) == 0
    assert [step["status"] for step in found.values()] == ["FAILED"] * 3 + ["skipped", "ok"]
    assert found["raises"]["figures"][0]["verdict"] == "ok" and "illegal" in found["raises"]["log"][-1]
    assert found["is_slow"]["figures"][0]["verdict"] == "missed"

    path.write_text("{}")
    with pytest.raises(SystemExit):
        run.main(options)
    assert path.read_text() == "{}"
