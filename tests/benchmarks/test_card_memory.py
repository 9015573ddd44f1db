"""No stage of a run holds a second copy of the model, as counted on the benchmark's pretend card."""

import json
import os
import subprocess
import sys

import pytest
import torch

from nemo_like.training.distill import replay
from tests.helpers import DEMO, ROOT, read_jsonl, write_rows

# Few layers make it quick, and a great width makes the weights outweigh a batch. They take no real memory.
PROGRAM = """
import json, pathlib, sys
import card_memory
from nemo_like import InputError
from nemo_like.training.distill import replay, restyle

tiny, shipped, *data = sys.argv[1:]
replay.SHIPPED_FOLDER = pathlib.Path(shipped)
sizes = {"width": 8192, "num_heads": 2, "inner_width": 32768, "num_layers": 2}
model = card_memory.hollow_model(tiny, sizes, sizes | {"max_positions": 448})
found = {"parameters": model.num_parameters / 1e9}
restyle._MAX_SECONDS_AHEAD = 0  # The teacher then works all through training.
whole = ["optim=adamw8bit", "checkpoint.average=true", "model.activation_checkpointing=true"]
found["whole"] = card_memory.count(model, 60, [*data, *whole])
found["lora"] = card_memory.count(model, 60, [*data, "recipe=lora", "model.lora.rank=1"])
for gigabytes in (60, 30):
    try:
        card_memory.count(model, gigabytes, data)
    except InputError as error:
        found[gigabytes] = str(error)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tiny, tmp_path_factory):
    if sys.platform != "linux" or not torch.backends.cuda.is_built():
        pytest.skip("the pretend card needs Linux's build of torch for CUDA")
    folder, rows = tmp_path_factory.mktemp("card"), read_jsonl(DEMO / "test.jsonl")
    rows = [{"audio_filepath": str(DEMO / row["audio_filepath"]), "text": row["text"]} for row in rows]
    parts = {"train": rows[:2], "val": rows[2:3], "test": rows[4:5]}
    data = [f"data.{name}={write_rows(folder / f'{name}.jsonl', own)}" for name, own in parts.items()]
    command = [sys.executable, "-c", PROGRAM, tiny, replay.SHIPPED_FOLDER, *data, "data.style=model"]
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "benchmarks")))
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*command, "teacher.max_hours=0.003"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def bytes_per_parameter(found, run):
    return {stage: peak / found["parameters"] for stage, peak in found[run].items()}


def test_with_adapters_every_stage_has_the_weights_once_in_half_precision(found):
    peaks = bytes_per_parameter(found, "lora")
    assert 4 <= peaks.pop("host") < 5.5
    assert list(peaks) == ["labelling", "probe", "baseline", "training", "validation", "closing"]
    assert all(2 < peak < 3.9 for peak in peaks.values()), peaks


def test_without_adapters_only_training_has_more_than_the_weights_in_half_precision(found):
    peaks = bytes_per_parameter(found, "whole")
    assert all(2 < peaks[stage] < 3.9 for stage in ("labelling", "closing")), peaks
    # The weights, the optimiser's 2 bytes, and the half-precision matrices in the place of the gradients.
    assert 8 < peaks["validation"] < 9.9 and peaks["validation"] < peaks["training"] < 13.9, peaks


def test_weights_that_cannot_be_trained_are_refused_with_what_would_fit(found):
    assert "has 60.0 GB for them. It would fit with optim=adamw8bit, or with recipe=lora." in found["60"]
    assert found["30"].endswith("Only adapters would fit: add recipe=lora.")
