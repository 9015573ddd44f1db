"""Puts the viewer together: opens its data and models, lays out the page, and joins the page's parts."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from markupsafe import Markup
from starlette.types import ASGIApp

from nemo_like.api import SpeechModel
from nemo_like.data.sources import Data
from nemo_like.errors import InputError, require_choice
from nemo_like.files import PathLike
from nemo_like.inference.options import DecodeOptions
from nemo_like.text.normalizers import NORMALIZERS
from nemo_like.viewer.browse import BrowseTab
from nemo_like.viewer.dataset import make_datasets, open_sources
from nemo_like.viewer.events import EventChannel, PageEvent, html_part
from nemo_like.viewer.mend import EditsTab
from nemo_like.viewer.metrics import MetricsTab, MistakesScan, SummaryScan
from nemo_like.viewer.predictions import ModelPredictor, RowScorer, open_predictors, results_among
from nemo_like.viewer.render import Content, join, note, problem, speech, tag
from nemo_like.viewer.row import RowPanel, choose_augmentation
from nemo_like.viewer.server import MAX_UPLOAD_BYTES
from nemo_like.viewer.state import Drawing, Session, Steps, Workspace

_STATIC = Path(__file__).parent / "static"
_THEME = gr.themes.Base(
    primary_hue="blue",
    neutral_hue="slate",
    spacing_size="sm",
    # The system's own fonts cover every script, and need no download.
    font=["system-ui", "sans-serif"],
    font_mono=["ui-monospace", "monospace"],
).set(
    input_border_width="1px",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    button_primary_background_fill="*primary_600",
    button_secondary_background_fill="*neutral_200",
    block_title_text_color="*neutral_600",
    block_title_text_color_dark="*neutral_300",
)


def open_workspace(
    data: Sequence[Data],
    compared: Sequence[SpeechModel | PathLike],
    *,
    edits: PathLike | None,
    output: PathLike,
    augment: Mapping[str, Any] | None,
    language: str | None,
    normalizer: str,
    beam: int,
    device: str | None,
) -> Workspace:
    """`compared` is the results files and models. The rest is as for `view`."""
    require_choice("normalizer", normalizer, NORMALIZERS)
    folder = Path(output).expanduser().absolute()
    if folder.is_file():
        raise InputError(f"The output {folder} is a file. Give the folder for mended manifests.")
    paths = [Path(item).expanduser() for item in compared if isinstance(item, str | os.PathLike)]
    augmentation = choose_augmentation(augment, paths)
    # Before the models, which are slow to load.
    sources = open_sources(data, language)
    compared = compared or results_among(list(sources.values()))
    scorer = RowScorer(open_predictors(compared, DecodeOptions(beam), device), normalizer)
    datasets = make_datasets(sources, edits, scorer.models[-1].model if scorer.models else None)
    return Workspace(datasets, scorer, augmentation, folder)


def make_app(workspace: Workspace) -> ASGIApp:
    """Gradio's page, with the routes for its events and its media."""
    app, channel = FastAPI(openapi_url=None), EventChannel(workspace)
    app.add_route("/events", channel.serve, methods=["POST"])
    app.add_route("/media/{name}", workspace.media.serve)
    # Each is given, or a GRADIO_ variable in the environment could turn it on.
    features = ["show_error", "ssr_mode", "mcp_server", "enable_monitoring", "pwa", "run_history"]
    known = inspect.signature(gr.mount_gradio_app).parameters
    off: dict[str, Any] = {name: False for name in features if name in known}
    script = (_STATIC / "viewer.js").read_text("utf-8")
    return gr.mount_gradio_app(
        app,
        _build_page(channel),
        "/",
        theme=_THEME,
        css=(_STATIC / "viewer.css").read_text("utf-8"),
        head=f'<script>{{\n{script}\nwindow.viewer = new Viewer("{channel.server_id}");\n}}</script>',
        footer_links=[],
        max_file_size=MAX_UPLOAD_BYTES,
        **off,
    )


def _build_page(channel: EventChannel) -> gr.Blocks:
    workspace = channel.workspace
    with gr.Blocks(title="nemo-like view", analytics_enabled=False, fill_width=True) as page:
        with gr.Row(elem_id="top", elem_classes="toolbar"):
            html_part("title", tag("h1", "nemo-like view"), scale=0, min_width=150)
            # Its value is a number, so that the browser has no way to name a path.
            source = gr.Dropdown(
                [(dataset.label, index) for index, dataset in enumerate(workspace.datasets)],
                value=0,
                label="Source and split",
                show_label=False,
                container=False,
                filterable=False,
                interactive=True,
                scale=0,
                min_width=380,
            )
        mistakes = None
        with gr.Row(elem_id="body"):
            with gr.Column(scale=8, min_width=560), gr.Tabs():
                with gr.Tab("Browse"):
                    browse = BrowseTab(channel, source)
                with gr.Tab("Summary") as summary_tab:
                    summary = MetricsTab("summary", channel, source, SummaryScan)
                with gr.Tab("Mistakes") as mistakes_tab:
                    if workspace.scorer.predictors:
                        start = partial(MistakesScan, workspace.scorer)
                        mistakes = MetricsTab("mistakes", channel, source, start)
                    else:
                        html_part(
                            "mistakes", note("Start the viewer with --model or --results to see mistakes.")
                        )
                with gr.Tab("Edits") as edits_tab:
                    edits = EditsTab(channel, source)
                with gr.Tab("Try"):
                    _add_try_tab(channel)
            with gr.Column(scale=5, min_width=380, elem_id="panel"):
                panel = RowPanel(channel)

        # These come after the panel's own listeners, and so see its edits.
        browse.listen([page.load, *panel.edited])
        summary.listen([summary_tab.select])
        summary.listen([source.change], "refresh")
        edits.listen([edits_tab.select], anchors=True)
        edits.listen([source.change, *panel.edited])
        panel.listen([browse.table.select, edits.view.select])
        if mistakes is not None:
            mistakes.listen([mistakes_tab.select])
            mistakes.listen([source.change, *panel.edited], "refresh")
            panel.listen([mistakes.view.select])
    return page


def _add_try_tab(channel: EventChannel) -> None:
    """The Try tab: upload or record audio, and watch the text arrive."""
    models = channel.workspace.scorer.models
    if not models:
        html_part("tried", note("Start the viewer with --model to transcribe your own audio here."))
        return
    codes = sorted(set.intersection(*(set(predictor.model.prompt.languages) for predictor in models)))
    detects = all(predictor.model.prompt.language_probe for predictor in models)
    choices = [("Detect it", "")] * detects + [(code, code) for code in codes]
    first = "" if detects else "en" if "en" in codes else next(iter(codes), None)
    label = f"Audio, up to {MAX_UPLOAD_BYTES // 2**20} MB"
    audio = gr.Audio(
        sources=["upload", "microphone"],
        type="filepath",
        label=label,
        editable=False,
        buttons=[],
        elem_id="own-audio",
    )
    with gr.Row(elem_classes="controls"):
        language = gr.Dropdown(choices, value=first, label="Language spoken", scale=0, min_width=180)
    html_part("tried")

    def steps(path: str | None, language: str) -> Steps:
        yield {"tried": ""}
        columns = [Markup()] * len(models)
        for index, predictor in enumerate(models if path else []):
            for columns[index] in _streamed(predictor, str(path), language or None):
                yield {"tried": tag("div.columns", join(columns))}

    def transcribe(_session: Session, _event: PageEvent, path: str | None, language: str) -> Drawing:
        return partial(steps, path, language)

    channel.listen([audio.change, language.change], transcribe, [audio, language], ["tried"])


def _streamed(predictor: ModelPredictor, path: str, language: str | None) -> Iterator[Markup]:
    """One model's column, each time that its text grows."""

    def shown(status: Content) -> Markup:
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
        yield shown(
            note(f"Done. Language: {pieces.language}.{remark}" if text else "Done. It heard no words.")
        )
