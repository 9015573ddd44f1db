"""The page for browsing, hearing and mending a data set, and for seeing a model's mistakes."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nemo_like.errors import InputError, require_choice
from nemo_like.files import PathLike
from nemo_like.logging import notice, warn
from nemo_like.viewer import address

if TYPE_CHECKING:
    from nemo_like.api import SpeechModel
    from nemo_like.data.sources import Data


class Viewer:
    """A running viewer. Closing it stops the server and removes its temporary files."""

    def __init__(self, url: str, resources: ExitStack) -> None:
        self.url, self._resources = url, resources

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _several(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def view(
    data: "Data | Sequence[Data]",
    *,
    model: "SpeechModel | PathLike | Sequence[SpeechModel | PathLike] | None" = None,
    results: PathLike | Sequence[PathLike] | None = None,
    port: int | None = None,
    host: str = "127.0.0.1",
    password: str | None = None,
    edits: PathLike | None = None,
    output: PathLike = ".",
    augment: Mapping[str, Any] | None = None,
    language: str | None = None,
    normalizer: str = "auto",
    beam: int = 1,
    device: str | None = None,
    block: bool = True,
) -> Viewer:
    """Serves the page until it is interrupted. With `block=False` it returns, and serves until closed."""
    if find_spec("gradio") is None:
        raise InputError("The viewer needs Gradio. Run: pip install 'nemo_like[viewer]'")
    password = password or os.environ.get(address.PASSWORD_VARIABLE) or None
    with ExitStack() as resources:
        # Before the slow imports and the model, so that a port in use is told at once.
        listener = resources.enter_context(address.listen(host, port, password))

        from nemo_like.inference.options import DecodeOptions
        from nemo_like.text.normalizers import NORMALIZERS
        from nemo_like.viewer import launch
        from nemo_like.viewer.mistakes import Judge
        from nemo_like.viewer.server import serving
        from nemo_like.viewer.session import Workspace
        from nemo_like.viewer.training_view import choose_augmentation

        require_choice("normalizer", normalizer, NORMALIZERS)
        folder = Path(output).expanduser().absolute()
        if folder.is_file():
            raise InputError(f"The output {folder} is a file. Give the folder for mended manifests.")
        runs = [Path(item).expanduser() for item in _several(model) if isinstance(item, str | os.PathLike)]
        augmentation = choose_augmentation(augment, runs)
        corpora = launch.open_corpora(_several(data), language, edits)
        compared = [*_several(results), *_several(model)] or launch.own_results(corpora)
        judge = Judge(launch.open_predictors(compared, DecodeOptions(beam), device), normalizer)
        resources.enter_context(serving(Workspace(corpora, judge, augmentation, folder), listener, password))

        viewer = Viewer(address.url_of(listener), resources.pop_all())
    if not address.is_loopback(host):
        warn("the password and the audio travel unencrypted. Outside a network you trust, use an SSH tunnel.")
    for corpus in corpora:
        notice(f"Edits to {corpus.label} are kept in {corpus.edits.path}")
    notice(f"The viewer is at {viewer.url}" + " Press Ctrl-C to stop it." * block)
    if block:
        with viewer:
            # With no timeout, Windows would not deliver Ctrl-C.
            while not threading.Event().wait(1):
                pass
    return viewer
