"""Takes a page's events in the order in which they happened, and answers with what has changed on its screen.

Gradio's queue cannot do this. It starts requests in a random order, its client can draw an older reply after
a newer one, and it leaves a reply unread if the request was sent as the stream of the last one closed. The
browser's side is static/link.js.
"""

import dataclasses
import json
import secrets
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import gradio as gr
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from nemo_like.errors import InputError
from nemo_like.viewer.render import problem
from nemo_like.viewer.scan import explain
from nemo_like.viewer.state import Drawing, ScreenChanges, Session, Steps, Updates, Workspace

# A browser has only six connections for all its tabs, so none is held for long.
_WAIT_SECONDS = 1.0
# What the page's script gets for a question. If that failed, it has only the key "problem".
Reply: TypeAlias = dict[str, Any]
# A job that draws as it goes, and returns a reply.
Replying: TypeAlias = Generator[Updates, None, Reply]
Control: TypeAlias = gr.components.Component


class PageEvent(BaseModel):
    """One thing that the user did."""

    # From 1 in each page. The page sends an event again until it has had an answer.
    number: int
    name: str
    # The values of the page's controls, by their labels.
    controls: dict[str, Any] = {}
    # The name of the button that was clicked, or of the move that a key stands for.
    clicked: str = ""
    # From the page's script: the key of a `row`, and what is wanted of it.
    details: dict[str, Any] = {}

    @property
    def reply_part(self) -> str:
        return f"reply {self.number}"


class _Message(BaseModel):
    server: str
    session: str
    seen: int
    events: list[PageEvent]


@dataclass(frozen=True)
class _Listener:
    handle: Callable[..., Any]
    inputs: Sequence[Control]
    parts: Sequence[str]
    replies: bool = False


class EventChannel:
    """Joins the page's controls and script to their handlers, and serves the route by which events arrive."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        # A page from an earlier run may have other listeners and sources under the same names.
        self.server_id = secrets.token_hex(8)
        self._listeners: dict[str, list[_Listener]] = {}

    def listen(
        self,
        events: Iterable[Any],
        handle: Callable[..., Drawing | None],
        inputs: Sequence[Control],
        parts: Sequence[str],
    ) -> None:
        """`handle(session, event, *values)` changes the state quickly, and returns a job to draw `parts`.

        An event is a control's, or the name of one that the script sends. Its listeners are called in the
        order in which they were added.
        """
        labels = json.dumps([control.label for control in inputs])
        for event in events:
            name = event if isinstance(event, str) else str(len(self._listeners))
            self._listeners.setdefault(name, []).append(_Listener(handle, inputs, parts))
            if not isinstance(event, str):
                clicked = "viewer.clicked" if event.event_name == "click" else "''"
                script = f"(...values) => {{ viewer.onControl('{name}', {labels}, values, {clicked}); }}"
                event(None, list(inputs), None, js=script)

    def answer(
        self,
        name: str,
        handle: Callable[..., Reply | Callable[[], Replying]],
        inputs: Sequence[Control] = (),
        parts: Sequence[str] = (),
    ) -> None:
        """Like `listen`, for a question of the script. `handle` returns the reply, or a job that does."""
        self._listeners.setdefault(name, []).append(_Listener(handle, inputs, parts, replies=True))

    def _handle(self, session: Session, event: PageEvent, listener: _Listener) -> None:
        screen, parts = session.screen, listener.parts
        try:
            values = (value_of(control, event.controls) for control in listener.inputs)
            result = listener.handle(session, event, *values)
        except Exception as error:
            if not listener.replies:
                # The other parts are left to the job that is drawing them.
                return screen.put(parts[0], problem(explain(error)))
            result = {"problem": explain(error)}
        if isinstance(result, dict):
            screen.put(event.reply_part, json.dumps(result))
        elif listener.replies:
            screen.show([event.reply_part, *parts], partial(_with_reply, event.reply_part, result))
        elif result is not None:
            screen.show(parts, result)

    def _answer(self, message: _Message) -> ScreenChanges:
        session = self.workspace.session(message.session)
        with session.lock:
            for event in message.events:
                for listener in self._listeners.get(event.name, ()) if session.accept(event.number) else ():
                    self._handle(session, event, listener)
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


def value_of(control: Control, controls: dict[str, Any]) -> Any:
    """What the page sent for a control, if the control could hold it."""
    given = controls.get(str(control.label), control.value)
    if isinstance(control, gr.Audio | gr.File):
        # The guard has checked that every `path` is that of an upload.
        return given["path"] if given else None
    if not isinstance(control, gr.Dropdown):
        return str(given or "")
    if given not in (value for _, value in control.choices):
        raise InputError(f"Choose a value for {control.label} from its list.")
    return given


def _with_reply(part: str, job: Callable[[], Replying]) -> Steps:
    try:
        reply = yield from job()
    except Exception as error:
        reply = {"problem": explain(error)}
    yield {part: json.dumps(reply)}


def html_part(name: str, value: str = "", **layout: Any) -> gr.HTML:
    """A part of the screen. Its `click` event is the press of a button in it."""
    script = f"viewer.attach('{name}', element, props, trigger, watch);"
    return gr.HTML(
        value, elem_id=name, elem_classes="own", js_on_load=script, apply_default_css=False, **layout
    )


def button(label: str, min_width: int = 80, **options: Any) -> gr.Button:
    return gr.Button(label, size="md", scale=0, min_width=min_width, **options)
