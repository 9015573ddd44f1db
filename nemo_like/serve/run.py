"""Starts the server and stops it. It loads nothing heavy at first, so a wrong address is told at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_like.errors import InputError
from nemo_like.files import PathLike, read_text
from nemo_like.logging import clock, notice, quietly, warn
from nemo_like.serve.limits import Limits
from nemo_like.web import RunningServer, is_loopback, listen, start_server, url_of

if TYPE_CHECKING:
    from nemo_like.model import Model

_KEY_VARIABLE = "NEMO_LIKE_API_KEY"
# Longer than clients and proxies keep an idle connection, or one could be closed as a request sets out on it.
_KEEP_ALIVE_SECONDS = 75


def serve(
    model: "Model | PathLike",
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    api_key_file: PathLike | None = None,
    max_upload_mb: float = Limits.max_upload_mb,
    max_audio_seconds: float = Limits.max_audio_seconds,
    max_queue: int = Limits.max_queue,
    language: str | None = None,
    target_language: str | None = None,
    device: str | None = None,
    quiet: bool = False,
    block: bool = True,
    **settings: Any,
) -> RunningServer:
    """Serves until SIGTERM or Ctrl-C. With `block=False` it returns, and serves until closed.

    `settings` are decoding options and prompt slots, as for `transcribe`. A request's own fields win.
    The result's `url` is what a client takes as its base URL, and closing it finishes what was accepted.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise InputError("Serving needs FastAPI and uvicorn. Run: pip install 'nemo_like[serve]'")
    limits, key = Limits(max_upload_mb, max_audio_seconds, max_queue), _read_key(api_key, api_key_file)
    if key is None and not is_loopback(host):
        raise InputError(
            f"Other machines could reach the server at {host or 'every address'}, so it needs an API key. "
            f"Set {_KEY_VARIABLE}, or give --api-key-file."
        )
    with quietly(quiet), ExitStack() as resources:
        listener = resources.enter_context(listen(host, [port]))

        from nemo_like.inference.encode import evaluating
        from nemo_like.inference.options import requested_slots, take_options
        from nemo_like.inference.prepare import prepare, ready_model
        from nemo_like.serve.app import make_app
        from nemo_like.serve.scheduler import Scheduler

        options, loaded = take_options(settings), ready_model(model, device)
        slots = requested_slots(loaded, language, target_language, settings)
        resources.enter_context(evaluating(loaded))
        scheduler = Scheduler(prepare(loaded, options.precision, options.compile), options)
        name = _public_name(loaded.origin)
        app = make_app(scheduler, slots, name=name, limits=limits, key=key, quiet=quiet)
        http, thread = start_server(app, listener, lifespan="on", timeout_keep_alive=_KEEP_ALIVE_SECONDS)

        def stop() -> None:
            http.should_exit = True

        def announce() -> None:
            if not is_loopback(host):
                warn(
                    "the key and the audio travel unencrypted. Outside a network you trust, add a TLS proxy."
                )
            notice(
                f"Limits: {limits.max_upload_mb:g} MB and {clock(limits.max_audio_seconds)} of audio for an "
                f"upload, and {limits.max_queue} requests at once."
            )
            notice(f"Serving {name} at {server.url}" + " Press Ctrl-C to stop." * block)

        url = f"{url_of(listener)}v1"
        if not block:
            decoding = threading.Thread(target=scheduler.run, name="decoding", daemon=True)
            decoding.start()
            for step in (decoding.join, thread.join, stop):
                resources.callback(step)
            server = RunningServer(url, resources.pop_all())
            announce()
            return server
        server = RunningServer(url, ExitStack())
        resources.callback(stop)
        with _stopping_on_signals(stop):
            announce()
            # In the thread that loaded the model, since another would start a second team of OpenMP's.
            scheduler.run()
            thread.join()
        return server


def _read_key(key: str | None, file: PathLike | None) -> str | None:
    """There is no flag for the key itself, since other users can read a command line."""
    if key is None:
        key = (os.environ.get(_KEY_VARIABLE) or None) if file is None else read_text(Path(file).expanduser())
    if key is not None and not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise InputError("The API key must be one line of ASCII, such as `openssl rand -hex 24` prints.")
    return key


def _public_name(origin: str | None) -> str:
    """A Hub id, or the last part of a path. Clients need not know this machine's folders."""
    path = Path(origin or "model").expanduser()
    return path.resolve().name if origin and path.exists() else origin or "model"


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM or Ctrl-C calls `stop`. A Ctrl-C after that interrupts as it always does."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop()
        notice("Finishing the requests that were accepted. Press Ctrl-C to quit at once.")

    is_main = threading.current_thread() is threading.main_thread()
    before = {one: signal.signal(one, handle) for one in (signal.SIGTERM, signal.SIGINT) if is_main}
    try:
        yield
    finally:
        for one, handler in before.items():
            signal.signal(one, handler)
