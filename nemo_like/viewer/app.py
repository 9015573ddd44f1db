"""Puts the viewer together: opens its data and models, lays out the page, and joins the page's parts."""

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp

from nemo_like.api import SpeechModel
from nemo_like.data.sources import Data
from nemo_like.errors import InputError, require_choice
from nemo_like.files import PathLike
from nemo_like.inference.options import DecodeOptions
from nemo_like.markup import note, tag
from nemo_like.text.normalizers import NORMALIZERS
from nemo_like.viewer.browse import BrowseTab
from nemo_like.viewer.dataset import make_datasets, open_sources
from nemo_like.viewer.editing import listen_for_edits
from nemo_like.viewer.edits_tab import EditsTab
from nemo_like.viewer.events import EventChannel, html_part
from nemo_like.viewer.metrics import MetricsTab, MistakesScan, SummaryScan
from nemo_like.viewer.navigation import Navigator
from nemo_like.viewer.predictions import RowScorer, open_predictors
from nemo_like.viewer.reading import digest_of
from nemo_like.viewer.row import RowPanel
from nemo_like.viewer.server import MAX_UPLOAD_BYTES
from nemo_like.viewer.state import Workspace
from nemo_like.viewer.training_view import choose_augmentation
from nemo_like.viewer.trial import add_try_tab

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("link", "edits", "editor", "route", "keyboard", "viewer")
_GO_TO = "Go to a row number or file name"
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
    predictors = open_predictors(
        compared, DecodeOptions(beam), device, language=language, sources=list(sources.values())
    )
    scorer = RowScorer(predictors, normalizer)
    datasets = make_datasets(sources, edits, scorer.models[-1].model if scorer.models else None)
    return Workspace(datasets, scorer, augmentation, folder, language)


def make_app(workspace: Workspace) -> ASGIApp:
    """Gradio's page, with the routes for its events and its media."""
    app, channel = FastAPI(openapi_url=None), EventChannel(workspace)
    app.add_route("/events", channel.serve, methods=["POST"])
    app.add_route("/media/{name}", workspace.media.serve)
    # Each is given, or a GRADIO_ variable in the environment could turn it on.
    features = ["show_error", "ssr_mode", "mcp_server", "enable_monitoring", "pwa", "run_history"]
    known = inspect.signature(gr.mount_gradio_app).parameters
    off: dict[str, Any] = {name: False for name in features if name in known}
    script = "\n".join((_STATIC / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    # What a browser keeps for a viewer is given only to one with the same sources.
    sources_id = digest_of([dataset.edits.path for dataset in workspace.datasets])
    arguments = json.dumps([channel.server_id, sources_id, bool(workspace.scorer.predictors)])
    script += f"window.viewer = new Viewer(...{arguments});"
    return gr.mount_gradio_app(
        app,
        _build_page(channel),
        "/",
        theme=_THEME,
        css=(_STATIC / "viewer.css").read_text("utf-8"),
        head=f"<script>{{\n{script}\n}}</script>",
        footer_links=[],
        max_file_size=MAX_UPLOAD_BYTES,
        **off,
    )


def _build_page(channel: EventChannel) -> gr.Blocks:
    workspace = channel.workspace
    with gr.Blocks(title="nemo-like view", analytics_enabled=False, fill_width=True) as page:
        with gr.Row(elem_id="top", elem_classes="toolbar"):
            html_part("title", tag("h1", "nemo-like view"), scale=0, min_width=150)
            go_to = tag("input", aria_label=_GO_TO, placeholder=_GO_TO, dir="auto", autocomplete="off")
            html_part("go-to", go_to, scale=0, min_width=250)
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
                min_width=280,
            )
        mistakes = None
        # Before the other listeners for an edit, so that they see it.
        listen_for_edits(channel)
        with gr.Row(elem_id="body"):
            with gr.Column(scale=8, min_width=0), gr.Tabs():
                with gr.Tab("Browse", elem_id="browse-tab") as browse_tab:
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
                with gr.Tab("Edits", elem_id="edits-tab") as edits_tab:
                    edits = EditsTab(channel, source)
                with gr.Tab("Try"):
                    add_try_tab(channel)
            with gr.Column(scale=5, min_width=360, elem_id="panel"):
                RowPanel(channel)
        html_part("dock")

        Navigator(channel, browse)
        page.load(None, None, browse.controls, js="() => viewer.start()")
        browse.listen(["edit", browse_tab.select])
        summary.listen([summary_tab.select])
        summary.listen([source.change], "refresh")
        edits.listen([edits_tab.select], anchors=True)
        edits.listen([source.change, "edit"])
        if mistakes is not None:
            mistakes.listen([mistakes_tab.select])
            mistakes.listen([source.change, "edit"], "refresh")
    return page
