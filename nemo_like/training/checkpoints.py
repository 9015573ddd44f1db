"""A run's last two checkpoints: written whole or not at all, and checked before they are trusted."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from nemo_like.errors import InputError, first_line
from nemo_like.files import require_version, staged_file
from nemo_like.formats import native
from nemo_like.logging import is_first_process, warn


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(child)


def is_finite(content: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in _tensors(content) if tensor.is_floating_point())


def _read_whole(path: Path) -> dict[str, Any]:
    # torch.load does not look at the checksums, so it would take flipped bits for weights.
    with zipfile.ZipFile(path) as archive:
        if (member := archive.testzip()) is not None:
            raise ValueError(f"{member} fails its checksum")
    return torch.load(path, map_location="cpu", weights_only=True)


class Checkpoints(TorchCheckpointIO):
    """Lightning stages a checkpoint in the temporary folder, so its move can be a copy that a kill tears."""

    def __init__(self, folder: Path) -> None:
        self.last, self.previous = folder / "last.ckpt", folder / "previous.ckpt"
        self._is_last_damaged = False
        self._loaded: dict[str, Any] | None = None

    def exist(self) -> bool:
        return self.last.exists() or self.previous.exists()

    def read_newest(self) -> dict[str, Any] | None:
        """The Trainer is then handed this very object, so the file is read once."""
        for path in filter(Path.exists, (self.last, self.previous)):
            try:
                self._loaded = _read_whole(path)
                entry = self._loaded[native.CHECKPOINT_KEY]
            except (MemoryError, PermissionError):
                raise
            except Exception as error:  # Damage can make the readers raise anything.
                self._is_last_damaged = True
                if path == self.previous or not self.previous.exists():
                    raise InputError(
                        f"{path} is damaged ({first_line(error)}), and the run has no whole checkpoint. "
                        f"Restore one, or set out to a new folder."
                    ) from None
                if is_first_process():
                    warn(f"{path} is damaged ({first_line(error)}). Continuing from {self.previous}.")
                continue
            require_version(entry, native.CHECKPOINT_VERSION, path)
            return self._loaded
        return None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        loaded, self._loaded = self._loaded, None
        assert loaded is not None
        return loaded

    def _keep_last_as_previous(self) -> None:
        link = self.previous.with_name(".previous.partial")
        try:
            # With a link, last.ckpt is never missing.
            os.link(self.last, link)
            link.replace(self.previous)
        except OSError:
            self.last.replace(self.previous)
        finally:
            with suppress(OSError):
                link.unlink()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not is_finite(checkpoint):
            raise InputError(
                f"The weights are not finite at step {checkpoint['global_step']}, so they were not saved. "
                "Start again with a lower optim.lr."
            )
        with staged_file(self.last) as staging:
            with staging.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            if self.last.exists() and not self._is_last_damaged:
                self._keep_last_as_previous()
        self._is_last_damaged = False
