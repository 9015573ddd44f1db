"""Mirrors a run to Weights & Biases, if that logger is chosen. Otherwise wandb is not even imported."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import where_is
from nemo_like.data.loading import load_audio
from nemo_like.errors import InputError, first_line
from nemo_like.files import read_json, require_version, write_json
from nemo_like.training.config import LoggerSettings, Settings
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.module import SpeechModule

FORMAT_VERSION = 1
_ADDRESS_FILE = "wandb.json"


def require_logger(name: str) -> None:
    if name == "wandb" and find_spec("wandb") is None:
        raise InputError("logger=wandb needs its package. Run: pip install 'nemo_like[wandb]'")


class Tracker:
    """Only the first rank starts it. Until then, and with any other logger, it does nothing."""

    def __init__(
        self, options: LoggerSettings, module: SpeechModule, data: SpeechDataModule, folder: Path
    ) -> None:
        self._options, self._module, self._data, self._folder = options, module, data, folder
        self._run: Any = None
        self._first_step = 0

    def _earlier_address(self) -> dict[str, Any]:
        """The W&B run to continue, unless the settings now name another project or team."""
        if not (path := self._folder / _ADDRESS_FILE).exists():
            return {}
        stored = read_json(path)
        require_version(stored, FORMAT_VERSION, path)
        address = {key: stored.get(key) for key in ("id", "project", "entity")}
        asked = {"project": self._options.project, "entity": self._options.entity}
        has_moved = any(value and address[key] not in (None, value) for key, value in asked.items())
        return {} if has_moved else {key: value for key, value in address.items() if value}

    def start(self, settings: Settings, *, is_resumed: bool) -> None:
        if self._options.name != "wandb":
            return
        import wandb

        options, earlier = self._options, self._earlier_address() if is_resumed else {}
        address: dict[str, Any] = {"project": options.project, "entity": options.entity} | earlier
        try:
            # What is None here is left to W&B's own variables, such as WANDB_PROJECT and WANDB_MODE.
            self._run = wandb.init(
                **address,
                resume="allow" if earlier else None,
                name=options.run_name,
                mode="offline" if options.offline else None,
                dir=str(self._folder),
                config=asdict(settings),
                allow_val_change=True,
                # A run of the caller's own stays open, and the terminal stays with the progress bar.
                reinit="create_new",
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise InputError(
                f"W&B did not start ({first_line(error)}). Run `wandb login`, or set logger.offline=true."
            ) from error
        self._first_step = self._run.step
        address = {key: getattr(self._run, key) or None for key in ("id", "project", "entity")}
        write_json(self._folder / _ADDRESS_FILE, {"format_version": FORMAT_VERSION, **address})

    @cached_property
    def _samples(self) -> dict[str, np.ndarray]:
        """The same rows at each validation, spread over the data. A long recording is heard only at first."""
        rows, samples = self._data.val_rows, {}
        places = np.linspace(0, len(rows) - 1, min(self._options.num_samples, len(rows))).round().astype(int)
        for number in rows[places].tolist():
            if (cut := self._data.val_corpus[number].cut) is not None:
                with suppress(InputError):  # Validation has named the row already.
                    audio = load_audio(cut)[: self._module.model.network.encoder.max_samples]
                    samples[where_is(cut)] = audio.copy()
        return samples

    def _table(self) -> Any:
        import wandb

        assert self._module.last_validation is not None
        rows = [
            [wandb.Audio(self._samples[u.where], sample_rate=SAMPLE_RATE), u.reference, u.prediction]
            for u in self._module.last_validation.utterances
            if u.where in self._samples
        ]
        return wandb.Table(columns=["audio", "reference", "prediction"], data=rows)

    def log(self, row: Mapping[str, Any]) -> None:
        """Takes a row of metrics.csv."""
        # W&B cannot rewind. It already has the steps that a resumed run repeats.
        if self._run is None or row["step"] < self._first_step:
            return
        figures = {name: value for name, value in row.items() if name != "step"}
        is_validation = "val_wer" in row
        if is_validation and self._samples:
            figures["val_samples"] = self._table()
        # A step stays open for its validation, if it has one.
        self._run.log(figures, step=row["step"], commit=is_validation)

    def summarize(self, report: Mapping[str, Any]) -> None:
        """W&B would show only the last step's figures, and the model that is kept is the best one."""
        if self._run is None:
            return
        self._run.summary["best_step"] = report["best_step"]
        for data in ("validation", "test", "joined", "general"):
            usual = "drift" if data == "validation" and report["verdict"] == "taught" else "wer"
            measure = (report.get(data) or {}).get("measure", usual)
            for moment in ("before", "after"):
                if (wer := ((report.get(data) or {}).get(moment) or {}).get("wer")) is not None:
                    self._run.summary[f"{data}_{measure}_{moment}"] = wer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._run is not None:
            self._run.finish(exit_code=int(kind is not None))
            self._run = None
