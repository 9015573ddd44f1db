"""Runs the web server in a thread, behind a guard that decides who may ask it for what.

Gradio on its own would also fetch URLs and serve other files for a browser, and would keep every upload.
"""

import base64
import hmac
import json
import logging
import os
import re
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nemo_like.web import asks_for_loopback, is_from_another_site, start_server

_ROUTES = re.compile(
    r"/(|config|events|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte|media)/.+)"
    r"|/gradio_api/(info|app_id|upload|upload_progress)/?"
)
FILE_ROUTE = "/gradio_api/file="
_MAX_EVENT_BYTES = 8 * 2**20
# The page loads nothing from another host, and no other site may frame it.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"

MAX_UPLOAD_BYTES = 200 * 2**20
_MAX_FOLDER_BYTES = 500 * 2**20
_MAX_FILES = 100
# Gradio takes the folder from the environment, so the viewers of one process must share it.
_FOLDER_VARIABLE = "GRADIO_TEMP_DIR"


@contextmanager
def serving(
    make_app: Callable[[], ASGIApp],
    listener: socket.socket,
    password: str | None,
    on_stop: Callable[[], None],
) -> Iterator[None]:
    """Serves until the block ends. The app is made here, since Gradio must first be given its folder.

    `on_stop` is called after the last request, and before the uploads are removed.
    """
    with _upload_folder() as folder:
        guard = GuardMiddleware(make_app(), password=password, upload_folder=folder)
        server, thread = start_server(guard, listener, timeout_graceful_shutdown=1)
        try:
            yield
        finally:
            # Replies that are still due are cancelled, and uvicorn would print a traceback for each.
            log, silence = logging.getLogger("uvicorn.error"), logging.Filter("nothing")
            log.addFilter(silence)
            server.should_exit = True
            thread.join(10)
            on_stop()
            log.removeFilter(silence)


class GuardMiddleware:
    """Lets through only the page's own requests, from someone who may see it, for what it serves."""

    def __init__(self, app: ASGIApp, *, password: str | None, upload_folder: Path) -> None:
        self._app, self._password, self._folder = app, password, upload_folder

    def _knows_password(self, request: Request) -> bool:
        try:
            given = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic "))
        except ValueError:
            return False
        return hmac.compare_digest(given.partition(b":")[2], str(self._password).encode(errors="replace"))

    def _refusal_of_sender(self, request: Request) -> Response | None:
        if self._password is not None and not self._knows_password(request):
            challenge = {"WWW-Authenticate": 'Basic realm="nemo-like view", charset="UTF-8"'}
            return PlainTextResponse("Give the viewer's password, with any user name.", 401, challenge)
        if self._password is None and not asks_for_loopback(request.headers):
            return PlainTextResponse("Open the viewer as localhost, or start it with a password.", 403)
        if is_from_another_site(request.headers):
            return PlainTextResponse("The viewer answers only its own page.", 403)
        return None

    def _refusal_of_target(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path.startswith(FILE_ROUTE):
            is_known = _is_upload(path.removeprefix(FILE_ROUTE), self._folder)
        else:
            is_known = bool(_ROUTES.fullmatch(path)) and "deep_link" not in request.query_params
        if not is_known:
            return PlainTextResponse("The viewer serves only its page, and the media of its rows.", 404)
        if request.method == "POST":
            size = request.headers.get("content-length", "")
            limit = MAX_UPLOAD_BYTES if "/upload" in path else _MAX_EVENT_BYTES
            if not size.isdecimal() or int(size) > limit:
                return PlainTextResponse(f"The limit is {limit // 2**20} MB.", 413)
        return None

    def _refusal_of_event(self, body: bytes) -> Response | None:
        try:
            paths = list(_paths_in(json.loads(body)))
        except (ValueError, RecursionError):
            return PlainTextResponse("That is not JSON.", 400)
        if all(isinstance(path, str) and _is_upload(path, self._folder) for path in paths):
            return None
        return PlainTextResponse("The viewer opens only files that were uploaded to it.", 403)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        refusal = self._refusal_of_sender(request) or self._refusal_of_target(request)
        if refusal is None and request.method == "POST":
            if "/upload" in scope["path"]:
                _make_room(self._folder, int(request.headers["content-length"]))
            else:
                body = await request.body()
                refusal, receive = self._refusal_of_event(body), _replaying(body, receive)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Content-Security-Policy", _POLICY)
            await send(message)

        await (refusal or self._app)(scope, receive, send_with_policy)


def _paths_in(value: Any) -> Iterator[Any]:
    """Every file that an event names, in the form that Gradio gives an upload."""
    if isinstance(value, dict) and "path" in value:
        yield value["path"]
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(child)


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Gives the app the body that the guard has already read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


# Uploads


class _SharedFolder:
    """The upload folder of this process's viewers, and the variable's value before there were any."""

    lock = threading.Lock()
    num_users = 0
    folder: tempfile.TemporaryDirectory[str]
    displaced: str | None


@contextmanager
def _upload_folder() -> Iterator[Path]:
    """The temporary folder where Gradio puts what is uploaded or recorded. The last viewer removes it."""
    with _SharedFolder.lock:
        if not _SharedFolder.num_users:
            _SharedFolder.folder = tempfile.TemporaryDirectory(prefix="nemo_like_view_")
            _SharedFolder.displaced = os.environ.get(_FOLDER_VARIABLE)
            os.environ[_FOLDER_VARIABLE] = _SharedFolder.folder.name
        _SharedFolder.num_users += 1
    try:
        yield Path(_SharedFolder.folder.name).resolve()
    finally:
        with _SharedFolder.lock:
            _SharedFolder.num_users -= 1
            if not _SharedFolder.num_users:
                _SharedFolder.folder.cleanup()
                os.environ.pop(_FOLDER_VARIABLE, None)
                if _SharedFolder.displaced is not None:
                    os.environ[_FOLDER_VARIABLE] = _SharedFolder.displaced


def _is_upload(path: str, folder: Path) -> bool:
    return "\0" not in path and os.path.isabs(path) and Path(path).resolve().is_relative_to(folder)  # noqa: PTH117


def _make_room(folder: Path, num_bytes: int) -> None:
    """Removes the oldest uploads. Each has a subfolder of its own."""
    uploads = [(path.stat(), path.parent) for path in folder.glob("*/*")]
    uploads.sort(key=lambda upload: upload[0].st_mtime_ns, reverse=True)
    for count, (stat, subfolder) in enumerate(uploads, start=1):
        num_bytes += stat.st_size
        if num_bytes > _MAX_FOLDER_BYTES or count >= _MAX_FILES:
            shutil.rmtree(subfolder, ignore_errors=True)
