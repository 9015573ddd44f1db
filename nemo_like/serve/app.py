"""The routes, and the life of one request: from its form, through a thread of its own, to its answer."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import FastAPI, Request
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from nemo_like.inference.reader import OpenClip
from nemo_like.inference.results import Transcript
from nemo_like.serve.guard import HEALTH_PATH, GuardMiddleware
from nemo_like.serve.limits import ApiError, Limits
from nemo_like.serve.protocol import (
    AudioRequest,
    error_response,
    event_of,
    missing_file,
    read_request,
    response_to,
)
from nemo_like.serve.scheduler import Job, Scheduler, failure_of
from nemo_like.serve.upload import Upload
from nemo_like.text.prompt import Slots

# As many as there may be hotwords, each in a field of its own.
_MAX_FIELDS = 5_100
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]

# What a request's thread hands over: any pieces of text, and then how it ended. None is a client that left.
_Step = str | Transcript | Response | ApiError | None


def make_app(
    scheduler: Scheduler, slots: Slots, *, name: str, limits: Limits, key: str | None, quiet: bool
) -> ASGIApp:
    """`name` is the model's, for clients. The scheduler is stopped after the last answer."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        scheduler.stop()

    app = FastAPI(openapi_url=None, lifespan=lifespan, redirect_slashes=False)
    description = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "nemo_like"}

    @app.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
    async def health() -> dict[str, Any]:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [description]}

    @app.get("/v1/models/{any_name:path}")
    async def model() -> dict[str, Any]:
        return description

    @app.post("/v1/audio/transcriptions")
    async def transcriptions() -> Response:
        return _Answer(scheduler, slots, limits, is_translation=False)

    @app.post("/v1/audio/translations")
    async def translations() -> Response:
        return _Answer(scheduler, slots, limits, is_translation=True)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. POST to /v1/audio/transcriptions or /v1/audio/translations."
        return error_response(ApiError(error.status_code, message, "unknown_url"))

    return GuardMiddleware(app, key=key, limits=limits, quiet=quiet)


class _Answer(Response):
    """Reads the upload and answers it. As a response, it can keep the upload while a stream lasts."""

    def __init__(self, scheduler: Scheduler, slots: Slots, limits: Limits, *, is_translation: bool) -> None:
        super().__init__()
        self._scheduler, self._slots, self._limits = scheduler, slots, limits
        self._is_translation, self._job = is_translation, Job()
        self._loop, self._steps = asyncio.get_running_loop(), asyncio.Queue[_Step]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if not request.headers.get("content-type", "").startswith("multipart/form-data"):
                raise missing_file()
            # Past a megabyte, it goes to a temporary file with no name, so not even a kill leaves it.
            async with request.form(max_files=1, max_fields=_MAX_FIELDS) as form:
                threading.Thread(target=self._work, args=[form], name="request", daemon=True).start()
                watching = asyncio.create_task(self._end_when_client_leaves(receive))
                await self._send_steps(scope, receive, send)
                watching.cancel()
        except HTTPException as error:
            refusal = error_response(ApiError(400, f"The form cannot be read: {error.detail}"))
            await refusal(scope, receive, send)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _end_when_client_leaves(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._scheduler.end(self._job)

    async def _send_steps(self, scope: Scope, receive: Receive, send: Send) -> None:
        """It returns only when the thread is done with the upload."""
        # A stream begins with its first text, so that a file which cannot be read still gets its status.
        step = await self._steps.get()
        step = error_response(step) if isinstance(step, ApiError) else step
        if isinstance(step, Response):
            return await step(scope, receive, send)
        if step is not None:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while isinstance(step, str | Transcript | ApiError):
            has_more = isinstance(step, str)
            await send({"type": "http.response.body", "body": event_of(step).encode(), "more_body": has_more})
            step = await self._steps.get() if has_more else None

    def _hand_over(self, step: _Step) -> None:
        with suppress(RuntimeError):  # The loop is closed if the server was interrupted.
            self._loop.call_soon_threadsafe(self._steps.put_nowait, step)

    def _work(self, form: FormData) -> None:
        """All that could hold up the event loop."""
        last: _Step
        try:
            last = self._transcribe(
                read_request(form, self._scheduler.decoder, self._slots, is_translation=self._is_translation)
            )
        except Exception as error:
            if isinstance(error, CancelledError):
                last = None
            else:
                last = error if isinstance(error, ApiError) else failure_of(error)
            # Its frames hold the audio, which would wait for the cycle collector.
            error.__traceback__ = error.__context__ = None
        self._hand_over(last)

    def _transcribe(self, request: AudioRequest) -> Transcript | Response:
        upload = Upload(
            request.file,
            max_seconds=self._limits.max_audio_seconds,
            allows_damage=request.allows_damage,
            check=self._job.raise_if_ended,
        )
        opened = OpenClip(request.decoder, upload.clip(request.decoder.options, request.slots))
        transcript = self._scheduler.transcribe(
            self._job, opened, self._hand_over if request.is_streamed else None
        )
        return transcript if request.is_streamed else response_to(request, transcript, upload.seconds)
