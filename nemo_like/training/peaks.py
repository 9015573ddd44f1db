"""Records the most memory that each stage of a run takes."""

import sys
from typing import Any

import psutil
import torch
from lightning import Callback, LightningModule, Trainer


class StagePeaks(Callback):
    """A card's peak is measured anew in each stage. A process has only its peak so far.

    The run begins `labelling`, `probe` and `closing`. The Trainer's hooks begin the stages between.
    """

    def __init__(self, device: torch.device, first_stage: str) -> None:
        self._device, self._stage = device, first_stage
        self._earlier: dict[str, float] = {}
        self._reset()

    def begin(self, stage: str) -> None:
        if stage != self._stage:
            self._earlier, self._stage = self.by_stage(), stage
            self._reset()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.begin("baseline" if trainer.sanity_checking else "validation")

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.begin("training")

    def by_stage(self) -> dict[str, float]:
        """In GB, for the stages that have begun."""
        peak = round(self._peak_bytes() / 1e9, 6)
        return self._earlier | {self._stage: max(peak, self._earlier.get(self._stage, 0.0))}

    def highest(self) -> float:
        """In GB, apart from the probe, which fills a card on purpose."""
        return max(peak for stage, peak in self.by_stage().items() if stage != "probe")

    def _reset(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.init()  # Until then, the allocator knows no device.
            torch.cuda.reset_peak_memory_stats(self._device)

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
