"""Where the starting model's labels are kept: in the cache for later runs, and in the run for a resume."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from nemo_like.data.cache import cached_folder, digest_of
from nemo_like.files import staged_folder
from nemo_like.model import Model

# Raise it when the teacher would label the same speech in another way. A run keeps the labels that it has.
_REVISION = 2


class LabelStore:
    """`model` labels on `device`. Labels differ a little by processor, so a run's `own` come first."""

    def __init__(self, model: Model, device: torch.device, own: Path | None = None) -> None:
        self.model, self.device, self._own = model, device, own
        self._cached: dict[str, Path] = {}

    def folder(
        self, question: Sequence[object], details: Callable[[], object], label: Callable[[Path], None]
    ) -> Path:
        """The one that `label` fills.

        `question` tells apart the labels of one run. The cache serves all runs, so it also needs the
        `details`: everything else that the labels depend on.
        """
        model = self.model
        tokenizer = hashlib.sha256(b"".join(model.tokenizer.files().values())).hexdigest()
        decodes = [model.window, model.suppressed_tokens, model.suppressed_first_tokens]
        key = digest_of([model.digest(), tokenizer, decodes, *question])
        if self._own is not None and (self._own / key).is_dir():
            return self._own / key

        def build(folder: Path) -> None:
            home = model.device
            model.network.to(self.device)
            label(folder)
            model.network.to(home)

        self._cached[key] = cached_folder(
            ["labels", _REVISION, key, model.prompt.settings(), details()], build
        )
        return self._cached[key]

    def keep(self, labels: Path) -> None:
        """Copies what came from the cache into a run's folder of them."""
        for key, folder in self._cached.items():
            with staged_folder(labels / key) as staging:
                for file in folder.iterdir():
                    shutil.copyfile(file, staging / file.name)
