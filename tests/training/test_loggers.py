"""A run's loggers. W&B's is the real client, offline, whose log is read as `wandb sync` would read it."""

import csv
import json
import struct
import sys

import pytest
import soundfile
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from nemo_like import InputError, SpeechModule
from tests.helpers import read_jsonl, read_metrics
from tests.training.runs import crash

BLOCK, HEADER = 32_768, 7
OFFLINE = ("logger=wandb", "logger.offline=true", "trainer.val_check_interval=4")


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    import wandb

    yield wandb
    wandb.teardown()


def records(path):
    """The file is a LevelDB log: blocks of pieces, of which the kinds 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), HEADER, b""
    while place + HEADER <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pieces += content[place + HEADER : (place := place + HEADER + length)]
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        if (left := -place % BLOCK) < HEADER:
            place += left


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def sessions(folder):
    found = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        stored = list(records(path))
        rows = [values(record.history.item) for record in stored if record.HasField("history")]
        found.append(
            {
                "run": next(record.run for record in stored if record.HasField("run")),
                "rows": {row["_step"]: row for row in rows},
                "config": values(item for record in stored for item in record.config.update),
                "summary": values(item for record in stored for item in record.summary.update),
                "exit": next(record.exit.exit_code for record in stored if record.HasField("exit")),
                "files": path.parent / "files",
            }
        )
    return found


def test_a_run_is_logged_and_continues_under_the_same_id(wandb, train, at_step, manifest, tmp_path):
    settings = (*OFFLINE, "logger.project=speech", "logger.num_samples=3", f"data.val={manifest}")
    at_step(6, crash)
    with pytest.raises(ZeroDivisionError):
        train(*settings)
    report = train(*settings)
    first, second = sessions(tmp_path / "run")
    assert first["run"].run_id == second["run"].run_id and second["run"].project == "speech"
    assert (first["exit"], second["exit"]) == (1, 0)
    assert first["config"]["optim"]["lr"] == 1e-3 and first["config"]["scheduler"]["name"] == "linear"
    assert (list(first["rows"]), list(second["rows"])) == ([0, 1, 2, 3, 4, 5], [5, 6, 7, 8])
    logged = first["rows"] | second["rows"]
    for row in read_metrics(tmp_path / "run"):
        name = "val_wer" if row["val_wer"] else "train_loss"
        assert logged[int(row["step"])][name] == pytest.approx(float(row[name]))
    assert second["summary"]["validation_wer_after"] == report["validation"]["after"]["wer"]

    [path] = second["files"].rglob("val_samples*.table.json")
    table = json.loads(path.read_text())
    assert table["columns"] == ["audio", "reference", "prediction"] and len(table["data"]) == 3
    assert {reference for _, reference, _ in table["data"]} <= {row["text"] for row in read_jsonl(manifest)}
    staged = [path for path in (tmp_path / "DATA").rglob("*") if path.is_file()]
    sounds = [soundfile.info(path) for path in staged if path.read_bytes()[:4] == b"RIFF"]
    assert sounds and all(0.39 < sound.duration < 0.6 for sound in sounds)


def test_the_logger_can_change_within_a_run_and_csv_needs_no_wandb(wandb, train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        with pytest.raises(InputError, match=r"pip install 'nemo_like\[wandb\]'"):
            train(*OFFLINE)
        assert not (tmp_path / "run").exists()
        train(OFFLINE[2], "trainer.max_steps=4")
    assert not list((tmp_path / "run").glob("wandb*"))
    train(*OFFLINE, "logger.num_samples=0")
    [session] = sessions(tmp_path / "run")
    assert list(session["rows"]) == [5, 6, 7, 8] and not list(session["files"].rglob("*.table.json"))


def test_a_client_that_does_not_start_says_how_to_log_in(wandb, train, monkeypatch):
    def refuse(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", refuse)
    with pytest.raises(InputError, match=r"No API key.*wandb login"):
        train(*OFFLINE)


class WithOwnFigure(SpeechModule):
    def training_step(self, batch, batch_idx):
        assert [isinstance(logger, CSVLogger) for logger in self.trainer.loggers] == [True, True]
        self.log("num_clips", float(len(batch.audio)), batch_size=1)
        return super().training_step(batch, batch_idx)


def figures(path):
    with path.open() as file:
        cells = [(row["step"], *cell) for row in csv.DictReader(file) for cell in row.items()]
    return sorted((int(step), name, value) for step, name, value in cells if value and name != "step")


def test_every_logger_gets_the_same_figures_once(train, tmp_path):
    own = [
        f"module._target_={__name__}.WithOwnFigure",
        "logger.own._target_=lightning.pytorch.loggers.CSVLogger",
    ]
    train(own, "trainer.max_steps=2")
    logged = figures(tmp_path / "run/metrics.csv")
    assert logged == figures(tmp_path / "run/lightning_logs/version_0/metrics.csv")
    steps = {"train_loss": [1, 2], "tokens_per_second": [1, 2], "num_clips": [1, 2], "val_wer": [0, 2]}
    assert {wanted: [step for step, name, _ in logged if name == wanted] for wanted in steps} == steps


def test_a_single_device_logs_whatever_rank_its_environment_names(train, tmp_path, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 3)
    train("trainer.max_steps=1")
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == ["0", "1", "1"]
