"""A web page for browsing, playing and mending a data set, and for seeing a model's mistakes on it.

This file loads nothing heavy. `app` puts the page together from its tabs (`browse`, `metrics`, `edits_tab`,
`trial`) and the `row` panel, and `server` serves it. The tabs get their `events` in order, keep their `state`
on the server, and `render` HTML and `media` from a `dataset` with its `edits`, `predictions` and each `scan`
or `listing` of it. Each version of a source has a `reading`, and an `outline` in which edits find their rows.
`mend` writes the new manifest.

The editor and the keys are the browser's own, in static/, which starts at viewer.js. `editing` and
`navigation` answer them, and a `bookmark` keeps the place and the unsaved typing.
"""

import os
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.logging import notice, warn
from nemo_like.web import RunningServer, is_loopback, listen, url_of

if TYPE_CHECKING:
    from nemo_like.api import SpeechModel
    from nemo_like.data.sources import Data

_PASSWORD_VARIABLE = "NEMO_LIKE_VIEWER_PASSWORD"
# 0 asks the system for any free port.
_USUAL_PORTS = (*range(7860, 7880), 0)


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
) -> RunningServer:
    """Serves the page until it is interrupted. With `block=False` it returns, and serves until closed."""
    if not (find_spec("gradio") and find_spec("cachetools")):
        raise InputError("The viewer needs Gradio and cachetools. Run: pip install 'nemo_like[viewer]'")
    password = password or os.environ.get(_PASSWORD_VARIABLE) or None
    with ExitStack() as resources:
        # Before the slow imports and the model, so that a port in use is reported at once.
        listener = resources.enter_context(_listen(host, port, password))

        from nemo_like.viewer.app import make_app, open_workspace
        from nemo_like.viewer.server import serving

        workspace = open_workspace(
            _several(data),
            [*_several(results), *_several(model)],
            edits=edits,
            output=output,
            augment=augment,
            language=language,
            normalizer=normalizer,
            beam=beam,
            device=device,
        )
        resources.enter_context(serving(lambda: make_app(workspace), listener, password, workspace.close))

        viewer = RunningServer(url_of(listener), resources.pop_all())
    if not is_loopback(host):
        warn("the password and the audio travel unencrypted. Outside a network you trust, use an SSH tunnel.")
    for dataset in workspace.datasets:
        notice(f"Edits to {dataset.label} are kept in {dataset.edits.path}")
    notice(f"The viewer is at {viewer.url}" + " Press Ctrl-C to stop it." * block)
    if block:
        with viewer:
            # With no timeout, Windows would not deliver Ctrl-C.
            while not threading.Event().wait(1):
                pass
    return viewer


def _several(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _listen(host: str, port: int | None, password: str | None) -> socket.socket:
    """Takes the port, or without one the first usual port that is free."""
    if not is_loopback(host) and not password:
        raise InputError(
            f"Other machines could reach the viewer at {host or 'every address'}, so it needs a password. "
            f"Set {_PASSWORD_VARIABLE}, or give --password."
        )
    return listen(host, _USUAL_PORTS if port is None else [port])
