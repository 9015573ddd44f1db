"""What the viewer and `serve` share: taking a port, starting uvicorn on it, and telling who is asking."""

import errno
import ipaddress
import re
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from nemo_like.errors import InputError

if TYPE_CHECKING:
    import uvicorn

_LOOPBACK = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class RunningServer:
    """A server at `url`. Closing it stops it, and frees what it holds."""

    def __init__(self, url: str, resources: ExitStack) -> None:
        self.url, self._resources = url, resources

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a server that listens on `host`."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, ports: Sequence[int]) -> socket.socket:
    """Takes the first of `ports` that is free. 0 asks the system for any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        if not 0 <= port <= 65_535:
            raise InputError(f"The port cannot be {port}. Give a number up to 65535, or 0 for any free port.")
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InputError(
                    f"Cannot listen on {host} port {port} ({error.strerror}). Give another --host or --port."
                ) from None
    raise InputError(f"Port {ports[0]} is in use. Give another with --port, or 0 for any that is free.")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def start_server(
    app: Any, listener: socket.socket, **config: Any
) -> tuple["uvicorn.Server", threading.Thread]:
    """Serves an ASGI app in a thread, which ends after the server's `should_exit` is set."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None, log_level="error", **config))
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise RuntimeError("The server did not start. Its error is above.")
        time.sleep(0.02)
    return server, thread


def asks_for_loopback(headers: Mapping[str, str]) -> bool:
    """A web site can point its own name at this machine, but a browser then still asks for that name."""
    return bool(_LOOPBACK.fullmatch(headers.get("host", "")))


def is_from_another_site(headers: Mapping[str, str]) -> bool:
    """Whether a browser sends the request for a page that is not this server's."""
    origin, is_own = headers.get("origin"), headers.get("sec-fetch-site") == "same-origin"
    return origin is not None and origin.partition("://")[2] != headers.get("host", "") and not is_own
