"""The Try tab: upload or record audio, and watch each model's text arrive."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import quote

import gradio as gr
from markupsafe import Markup

from nemo_like.errors import InputError
from nemo_like.markup import Content, join, note, speech, tag
from nemo_like.text.languages import resolve_language
from nemo_like.viewer.events import EventChannel, PageEvent, html_part
from nemo_like.viewer.predictions import ModelPredictor
from nemo_like.viewer.render import problem
from nemo_like.viewer.server import FILE_ROUTE, MAX_UPLOAD_BYTES
from nemo_like.viewer.state import Drawing, Session, Steps


def add_try_tab(channel: EventChannel) -> None:
    models = channel.workspace.scorer.models
    if not models:
        html_part("tried", note("Start the viewer with --model to transcribe your own audio here."))
        return
    with gr.Row(equal_height=True):
        # Not an Audio, which refuses what the browser takes for video.
        label = f"Audio or video, up to {MAX_UPLOAD_BYTES // 2**20} MB"
        upload = gr.File(label=label, height=160, min_width=220, elem_id="own-audio")
        recording = gr.Audio(
            sources=["microphone"],
            type="filepath",
            label="Or record",
            editable=False,
            buttons=[],
            min_width=220,
            elem_id="own-voice",
        )
    with gr.Row(elem_classes="controls"):
        language = _language_choice(models, channel.workspace.language)
    html_part("tried")

    def transcribe(_session: Session, _event: PageEvent, file: str, voice: str, language: str) -> Drawing:
        return partial(_steps, models, file or voice, language or None, has_player=bool(file))

    changes = [upload.change, recording.change, language.change]
    channel.listen(changes, transcribe, [upload, recording, language], ["tried"])
    upload.upload(None, None, recording, js="() => null")
    recording.start_recording(None, None, upload, js="() => null")


def _language_choice(models: Sequence[ModelPredictor], given: str | None) -> gr.Dropdown:
    codes = sorted(set.intersection(*(set(predictor.model.prompt.languages) for predictor in models)))
    detects = all(predictor.model.prompt.language_probe for predictor in models)
    first = given or ("" if detects else "en" if "en" in codes else next(iter(codes), ""))
    # A language that a model lacks stays the choice, and that model then says so.
    with suppress(InputError):
        first = resolve_language(first, codes, "The language")
    choices = [("Detect it", "")] * detects + [(code, code) for code in sorted({*codes, first} - {""})]
    return gr.Dropdown(choices, value=first, label="Language spoken", scale=0, min_width=180)


def _steps(
    models: Sequence[ModelPredictor], path: str | None, language: str | None, *, has_player: bool
) -> Steps:
    yield {"tried": ""}
    if not path:
        return
    player = tag("audio", src=f".{FILE_ROUTE}{quote(path)}", controls="") if has_player else None
    columns = [Markup()] * len(models)
    for index, predictor in enumerate(models):
        for columns[index] in _streamed(predictor, path, language):
            yield {"tried": join(player, tag("div.columns", columns))}


def _streamed(predictor: ModelPredictor, path: str, language: str | None) -> Iterator[Markup]:
    """One model's column, each time that its text grows."""

    def shown(*status: Content) -> Markup:
        return tag("div", tag("h3", predictor.name), speech("div.written", text, language), status)

    text = ""
    yield shown(note("Listening…"))
    try:
        pieces = predictor.model.stream(path, language=language)
        for piece in pieces:
            text += piece
            yield shown(note("Writing…"))
    except InputError as error:
        yield shown(problem(str(error).replace(f"{path}: ", "", 1).replace(path, "The file")))
    else:
        remark = " The model looped or was cut off." * (pieces.looped or pieces.truncated)
        done = f"Done. Language: {pieces.language}.{remark}" if text else "Done. It heard no words."
        yield shown(note(done), problem(f"Warning: {pieces.warning}") if pieces.warning else None)
