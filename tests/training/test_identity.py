"""What makes a run the same run, and what a resumed one inherits."""

import json

import pytest
import yaml

import nemo_like
from nemo_like import InputError
from tests.helpers import read_jsonl, sound, write_rows, write_wav


def test_changed_data_is_refused_with_what_differs(train, manifest, tmp_path):
    train("trainer.max_steps=1")
    rows = read_jsonl(manifest)
    for changed, message in (
        (rows[1:], r"it had 20 usable rows \(0:10\) and has 19"),
        ([rows[0] | {"text": "maybe"}, *rows[1:]], r"\(its text, prompts or order changed\)"),
    ):
        with pytest.raises(InputError, match=f"data.train has other content.*{message}"):
            train(f"data.train={write_rows(tmp_path / 'other.jsonl', changed)}")
    train("trainer.max_steps=1", f"data.train={write_rows(tmp_path / 'other.jsonl', rows * 3)}", out="voices")
    voices = write_rows(
        tmp_path / "other.jsonl", [row | {"speaker": n // 3} for n, row in enumerate(rows * 3)]
    )
    with pytest.raises(InputError, match="its held-out rows"):
        train(f"data.train={voices}", out="voices")
    write_wav(tmp_path / "0.wav", sound(0.4) / 2)
    with pytest.raises(InputError, match=r"\(its audio changed\)"):
        train()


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
