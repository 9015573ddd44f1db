"""Decides, before any of an upload is read, who may ask and whether there is room. It also keeps the log."""

import asyncio
import hmac
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nemo_like.logging import notice, quietly
from nemo_like.serve.limits import ApiError, Limits
from nemo_like.serve.protocol import error_response
from nemo_like.web import asks_for_loopback, is_from_another_site

HEALTH_PATH = "/health"
# Room for the other fields, beside a file of just the limit.
_FIELD_BYTES = 2**16
# An upload that stalls would keep its place in the queue, and keep the server from stopping.
_MAX_STALL_SECONDS = 30.0
_MAX_DRAIN_SECONDS = 5.0


class GuardMiddleware:
    """Refuses a request with no key or no place in the queue, and ends an upload that is past the limit."""

    def __init__(self, app: ASGIApp, *, key: str | None, limits: Limits, quiet: bool) -> None:
        self._app, self._key, self._limits, self._is_quiet = app, key, limits, quiet
        self._uploads: set[_Exchange] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] != "POST" and scope["path"] == HEALTH_PATH):
            return await self._app(scope, receive, send)
        started, headers, is_upload = time.monotonic(), Headers(scope=scope), scope["method"] == "POST"
        exchange = _Exchange(receive, send, self._limits, has_body=is_upload)
        try:
            self._require_known_sender(headers)
            if is_upload:
                self._require_room(headers, exchange)
        except ApiError as error:
            await error_response(error)(scope, receive, exchange.send)
        else:
            self._uploads |= {exchange} if is_upload else set()
            try:
                await self._app(scope, exchange.receive, exchange.send)
            finally:
                self._uploads.discard(exchange)
        # Only a path of our own, since any other is text that a client chose.
        path, status = getattr(scope.get("route"), "path", "-"), exchange.status or "left"
        with quietly(self._is_quiet):
            notice(f"{scope['method']} {path} {status} {time.monotonic() - started:.2f} s")

    def _require_known_sender(self, headers: Headers) -> None:
        if self._key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.strip().encode(), self._key.encode()
            ):
                raise ApiError(
                    401, "Send this server's API key, as `Authorization: Bearer KEY`.", "invalid_api_key"
                )
        elif not asks_for_loopback(headers) or is_from_another_site(headers):
            # Any page that is open in a browser on this machine can send to its loopback address.
            message = "With no API key, this server answers only programs that call it as localhost."
            raise ApiError(403, message, "api_key_required")

    def _require_room(self, headers: Headers, exchange: "_Exchange") -> None:
        if (size := headers.get("content-length", "")).isdecimal():
            exchange.require_within_limit(int(size))
        # One that has its answer may still be tidying up when its client asks again.
        if sum(not upload.is_answered for upload in self._uploads) >= self._limits.max_queue:
            message = f"The queue is full, at {self._limits.max_queue} requests. Try again in a moment."
            raise ApiError(429, message, "rate_limit_exceeded")


class _Exchange:
    """One request's `receive` and `send`. It counts the body, which a chunked upload gives no length for."""

    def __init__(self, receive: Receive, send: Send, limits: Limits, *, has_body: bool) -> None:
        self._receive, self._send, self._max_mb = receive, send, limits.max_upload_mb
        self._num_bytes, self._has_more = 0, has_body
        self.status: int | None = None
        self.is_answered = False

    def require_within_limit(self, num_bytes: int) -> None:
        if num_bytes > self._max_mb * 2**20 + _FIELD_BYTES:
            message = (
                f"The upload is over {self._max_mb:g} MB, this server's limit. Compress it, or send parts."
            )
            raise ApiError(413, message, "file_too_large", "file")

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(_MAX_STALL_SECONDS if self._has_more else None):
                message = await self._receive()
        except TimeoutError:
            self._has_more = False
            raise ApiError(408, f"The upload stalled for {_MAX_STALL_SECONDS:g} s. Send it again.") from None
        self._has_more = message.get("more_body", False)
        self._num_bytes += len(message.get("body", b""))
        self.require_within_limit(self._num_bytes)
        return message

    async def send(self, message: Message) -> None:
        self.is_answered = message["type"] == "http.response.body" and not message.get("more_body")
        if message["type"] == "http.response.start":
            self.status = message["status"]
        elif self.is_answered and self._has_more:
            # Most clients read no answer until they have sent it all. Closing now would lose them the reason.
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAX_DRAIN_SECONDS):
                    while (await self._receive()).get("more_body"):
                        pass
            message = {"type": "http.response.body"}
        await self._send(message)
