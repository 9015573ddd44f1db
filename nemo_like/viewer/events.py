"""Takes a page's events in the order in which they happened, and answers with what has changed on its screen.

Gradio's queue cannot do this. It starts requests in a random order, its client can draw an older reply after
a newer one, and it leaves a reply unread if the request was sent as the stream of the last one closed. The
browser's side is static/viewer.js.
"""

import dataclasses
import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from nemo_like.errors import InputError
from nemo_like.viewer.render import problem
from nemo_like.viewer.scan import explain
from nemo_like.viewer.state import Drawing, ScreenChanges, Session, Steps, Workspace

# A browser has only six connections for all its tabs, so none is held for long.
_WAIT_SECONDS = 1.0


class PageEvent(BaseModel):
    """One thing that the user did, with the values of the controls that its listener asked for."""

    # From 1 in each page. The page sends an event again until it has had an answer.
    number: int
    listener: int
    values: list[Any]
    # The name of the button, or the key of the row, that was last clicked in an `html_part`.
    clicked: str
    # The key of the row whose text the editor holds.
    edited: str


class _Message(BaseModel):
    server: str
    session: str
    seen: int
    events: list[PageEvent]


@dataclass(frozen=True)
class _Listener:
    handle: Callable[..., Drawing | None]
    inputs: Sequence[gr.components.Component]
    parts: Sequence[str]


class EventChannel:
    """Joins the page's controls to their handlers, and serves the one route by which events arrive."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        # A page from an earlier run may have other listeners and sources under the same numbers.
        self.server_id = secrets.token_hex(8)
        self._listeners: list[_Listener] = []

    def listen(
        self,
        events: Iterable[Any],
        handle: Callable[..., Drawing | None],
        inputs: Sequence[gr.components.Component],
        parts: Sequence[str],
    ) -> None:
        """`handle(session, event, *values)` changes the state quickly, and returns a job to draw `parts`."""
        script = f"(...values) => {{ viewer.send({len(self._listeners)}, values.slice(0, {len(inputs)})); }}"
        self._listeners.append(_Listener(handle, inputs, parts))
        for event in events:
            event(None, list(inputs), None, js=script)

    def _handle(self, session: Session, event: PageEvent) -> None:
        listener = self._listeners[event.listener]
        try:
            values = map(_value, listener.inputs, event.values)
            if (drawing := listener.handle(session, event, *values)) is not None:
                session.screen.show(listener.parts, drawing)
        except Exception as error:
            # The other parts are left to the job that is drawing them.
            session.screen.show(listener.parts[:1], partial(_failure, listener.parts[0], explain(error)))

    def _answer(self, message: _Message) -> ScreenChanges:
        session = self.workspace.session(message.session)
        with session.lock:
            for event in message.events:
                if event.listener in range(len(self._listeners)) and session.accept(event.number):
                    self._handle(session, event)
        return session.screen.changes(message.seen, _WAIT_SECONDS)

    async def serve(self, request: Request) -> Response:
        try:
            message = _Message.model_validate(await request.json())
        except ValidationError:
            return PlainTextResponse("That is not a message from the viewer's page.", 400)
        if message.server != self.server_id:
            return PlainTextResponse("The viewer has been restarted. Reload this page.", 409)
        changes = await run_in_threadpool(self._answer, message)
        # In ASCII, since a row's text can hold half a surrogate pair.
        return Response(json.dumps(dataclasses.asdict(changes)), media_type="application/json")


def _value(control: gr.components.Component, given: Any) -> Any:
    """What the page sent for a control, if the control could hold it."""
    if isinstance(control, gr.Audio):
        # The guard has checked that every `path` is that of an upload.
        return given["path"] if given else None
    if not isinstance(control, gr.Dropdown):
        return str(given or "")
    if given not in (value for _, value in control.choices):
        raise InputError(f"Choose a value for {control.label} from its list.")
    return given


def _failure(part: str, message: str) -> Steps:
    yield {part: problem(message)}


def html_part(name: str, value: str = "", **layout: Any) -> gr.HTML:
    """A part of the screen. Its `select` event is the choice of a row, and `click` the press of a button."""
    script = f"viewer.attach('{name}', element, props, trigger);"
    return gr.HTML(
        value, elem_id=name, elem_classes="own", js_on_load=script, apply_default_css=False, **layout
    )


def button(label: str, min_width: int = 80, **options: Any) -> gr.Button:
    return gr.Button(label, size="md", scale=0, min_width=min_width, **options)
