"""The panel beside the tabs, where the selected row is played, corrected, and shown as training sees it."""

import codecs
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
import yaml
from lhotse.cut import Cut
from markupsafe import Markup

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import to_mono
from nemo_like.data import codec_rows
from nemo_like.data.augment import AUGMENTATION_SETTINGS, Augmentation
from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import Row, slots_of, with_slots
from nemo_like.data.loading import load_audio, load_channels
from nemo_like.data.packing import into_windows
from nemo_like.data.screening import screen
from nemo_like.errors import InputError, first_line, require_choice
from nemo_like.files import read_text
from nemo_like.logging import clock, counted
from nemo_like.model import Model
from nemo_like.text.tokenizer import Tokenizer
from nemo_like.viewer.dataset import EditableDataset, RowEntry
from nemo_like.viewer.events import EventChannel, PageEvent, button, html_part
from nemo_like.viewer.media import MediaCache, draw_frames, draw_spectrogram, draw_waveform
from nemo_like.viewer.mend import with_text
from nemo_like.viewer.predictions import RowScorer
from nemo_like.viewer.render import (
    Content,
    action,
    audio_name,
    edit_badges,
    join,
    letter,
    note,
    prediction_cell,
    problem,
    seconds_text,
    section,
    shortened,
    speech,
    tag,
    text_cell,
)
from nemo_like.viewer.state import Drawing, Session, Steps, Updates

# "edited" is the key of the row whose text is in the editor. The two are drawn together, and the page sends
# that key with each event, so an edit cannot go to a row that was clicked but is not shown yet.
_TEXT_PARTS = ("editor", "edited")
_EDIT_PARTS = ("edit-status", "exclusion", "about")
_ALL_PARTS = ("sound", "augmented", "fields", *_TEXT_PARTS, *_EDIT_PARTS)

# A longer clip is played in mono at 16 kHz, which takes a sixth of the memory of 48 kHz stereo.
_MAX_NATIVE_SAMPLES = 2**24
_MAX_SECONDS = 3_600
_BROWSER_RATES = range(3_000, 192_001)
_MAX_CHARS = 20_000
_MAX_FIELDS = 60

# Training changes nothing unless it is asked to, which would leave nothing to hear.
EXAMPLE_AUGMENTATION = Augmentation(
    DataSettings(speed_change=0.1, gain_db=6, reverb_share=0.5, telephone_share=0.25)
)
_NUM_WINDOWS_SHOWN = 3


class RowPanel:
    """Lays out the panel and handles its events. Each edit that the user makes goes through `_edit`."""

    def __init__(self, channel: EventChannel) -> None:
        self._channel, self._workspace, self._scorer = channel, channel.workspace, channel.workspace.scorer
        html_part("sound", note("Select a row to hear it. The arrow keys then go through the rows."))
        # The style sheet hides it while there is no row.
        with gr.Column(elem_id="mend"):
            text = gr.Textbox(label="Text", lines=2, max_lines=10, elem_id="editor", interactive=True)
            with gr.Row(elem_classes="toolbar"):
                save = button("Save text", variant="primary", min_width=100)
                exclusion = html_part("exclusion", scale=0, min_width=120)
            status = html_part("edit-status")
            html_part("about")
            augmented = html_part("augmented")
            html_part("fields")
        # The events after which other views of the edits are stale.
        self.edited = [save.click, status.click, exclusion.click]
        channel.listen([save.click], self._edit, [text], [*_EDIT_PARTS, *_TEXT_PARTS])
        channel.listen([status.click], self._edit, [], [*_EDIT_PARTS, *_TEXT_PARTS])
        # Not the editor, which may hold words that are not saved yet.
        channel.listen([exclusion.click], self._edit, [], _EDIT_PARTS)
        channel.listen([augmented.click], self._augment_again, [], ["augmented"])

    def listen(self, events: list[Any]) -> None:
        """Shows the row that each of these events selects."""
        self._channel.listen(events, self._select, [], _ALL_PARTS)

    def _select(self, session: Session, event: PageEvent) -> Drawing:
        session.select(event.clicked)
        return partial(self._row_steps, session, event.clicked)

    def _edit(self, session: Session, event: PageEvent, text: str | None = None) -> Drawing | None:
        dataset, entry = session.find(event.edited)
        if text is not None:
            dataset.correct(entry, text)
        elif event.clicked == "undo":
            dataset.undo(entry)
        else:
            dataset.exclude(entry, event.clicked == "exclude")

        def steps() -> Steps:
            yield _edit_state(event.edited, dataset, entry)
            yield from self._about_steps(dataset, entry, dataset.row(entry))

        return None if session.has_moved_on(event.edited) else steps

    def _augment_again(self, session: Session, event: PageEvent) -> Drawing | None:
        def steps() -> Steps:
            dataset, entry = session.find(event.edited)
            yield {"augmented": self._augmented_view(dataset, dataset.row(entry))}

        return None if session.has_moved_on(event.edited) else steps

    def _tokens_view(self, dataset: EditableDataset, entry: RowEntry, row: Row) -> Markup | None:
        if not self._scorer.models or row.cut is None:
            return None
        predictor = self._scorer.models[-1]
        if (text := dataset.edit_of(entry).text) is not None:
            row = dataclasses.replace(row, cut=with_text(row.cut, text))
        prediction = predictor.known(dataset, entry)
        if prediction is None and entry.language is None:
            return None  # It waits for the language that the model detects.
        detected = prediction.language if prediction else None
        return _training_tokens(predictor.model, row, is_timed=dataset.is_timed, detected=detected)

    def _about_view(self, dataset: EditableDataset, entry: RowEntry, row: Row) -> Markup:
        return join(
            section("Findings", lambda: _findings_view(dataset, entry, row)),
            section(None, lambda: _predictions_view(self._scorer, dataset, entry)),
            section("As training sees it", lambda: self._tokens_view(dataset, entry, row)),
        )

    def _augmented_view(self, dataset: EditableDataset, row: Row) -> Markup:
        def draw() -> Markup:
            model, workspace = self._scorer.models[-1].model, self._workspace
            return _augmented(model, row, workspace.augmentation, workspace.media, is_timed=dataset.is_timed)

        return section("After augmentation", draw)

    def _about_steps(self, dataset: EditableDataset, entry: RowEntry, row: Row) -> Steps:
        # Asked before it is drawn, since another job may transcribe the row just after.
        is_prepared = self._scorer.is_prepared(dataset, entry)
        yield {"about": self._about_view(dataset, entry, row)}
        if not is_prepared:
            self._scorer.prepare(dataset, [entry])
            yield {"about": self._about_view(dataset, entry, row)}

    def _row_steps(self, session: Session, key: str) -> Steps:
        """Draws the quick parts first. The first step replaces all that was shown of the last row."""
        dataset, entry = session.find(key)
        media, row = self._workspace.media, dataset.row(entry)
        sound = _sound_view(media, dataset, entry, row)
        fields = section("Fields", lambda: _fields_view(entry))
        yield _edit_state(key, dataset, entry) | {
            "sound": sound,
            "about": "",
            "augmented": "",
            "fields": fields,
        }
        if frames := section("Frames", lambda: draw_frames(row, media)):
            yield {"sound": join(sound, frames)}
        about = self._about_steps(dataset, entry, row)
        yield next(about)
        if self._scorer.models and row.cut is not None:
            yield {"augmented": self._augmented_view(dataset, row)}
        yield from about


# The text and its edits


def _edit_state(key: str, dataset: EditableDataset, entry: RowEntry) -> Updates:
    label, move = (
        ("Include row", "include") if dataset.edit_of(entry).excluded else ("Exclude row", "exclude")
    )
    return {
        "edited": key,
        "editor": dataset.text_of(entry) or "",
        "exclusion": action(label, move),
        "edit-status": _edit_status(dataset, entry),
    }


def _edit_status(dataset: EditableDataset, entry: RowEntry) -> Markup:
    edit = dataset.edit_of(entry)
    marks = [note(f"Keep a line for each of its {entry.num_cues} timed cues.")] * (entry.num_cues > 1)
    if edit.text is not None or edit.excluded:
        marks.append(tag("div.line", tag("div", edit_badges(edit)), action("Undo edits", "undo")))
    if edit.text is not None:
        marks += [note("Saved. The source has:"), text_cell(entry.text, entry.language, _MAX_CHARS)]
    return join(marks)


# The sound


def _sound_view(media: MediaCache, dataset: EditableDataset, entry: RowEntry, row: Row) -> Markup:
    if (cut := row.cut) is None:
        return join(_heading(entry), problem(str(row.problem)))
    return join(_heading(entry), section(None, lambda: join(_sound(cut, media), _layout(dataset, row))))


def _heading(entry: RowEntry) -> Markup:
    length = "" if entry.duration is None else seconds_text(entry.duration)
    about = " · ".join(filter(None, [audio_name(entry), length]))
    return tag("h2", tag("span", f"Row {entry.number:,}"), tag("bdi.meta", about))


def _sound(cut: Cut, media: MediaCache) -> Markup:
    samples, rate = playable_audio(cut)
    return join(
        tag("audio.segment", src=media.sound(samples, rate), controls="", autoplay=""),
        draw_waveform(samples, rate),
        draw_spectrogram(to_mono(samples, rate), rate, media),
        note(f"This is the first hour of {clock(cut.duration)}.") if cut.duration > _MAX_SECONDS else None,
    )


def playable_audio(cut: Cut) -> tuple[np.ndarray, int]:
    """Samples (channels, time) and their rate: the file's own, unless a browser could not take those."""
    if cut.duration > _MAX_SECONDS:
        cut = cut.truncate(duration=_MAX_SECONDS)
    if cut.num_samples * cut.num_channels > _MAX_NATIVE_SAMPLES or cut.sampling_rate not in _BROWSER_RATES:
        return load_audio(cut)[None], SAMPLE_RATE
    samples = load_channels(cut)
    return samples if len(samples) <= 2 else to_mono(samples, cut.sampling_rate)[None], cut.sampling_rate


def _layout(dataset: EditableDataset, row: Row) -> Markup | None:
    """For a row of codec tokens, which codec decoded it and how its matrix was read."""
    if row.audio_path or not codec_rows.has_tokens(row.fields):
        return None
    codec, _, layout = codec_rows.read_codes(row.fields, dataset.source.spec.codec)
    return tag("p.note.layout", f"Decoded by {Path(codec.name).name} from {layout}.")


# Findings, predictions and fields


def _findings_view(dataset: EditableDataset, entry: RowEntry, row: Row) -> Markup:
    found = [] if entry.problem else dataset.findings.of_row(entry.number, row)
    return join(
        tag("p.finding", tag(f"span.badge.{one.severity}", one.severity), one.message) for one in found
    )


def _predictions_view(scorer: RowScorer, dataset: EditableDataset, entry: RowEntry) -> Markup:
    parts: list[Content] = []
    scores = scorer.scores(dataset, entry)
    for index, (predictor, scored) in enumerate(zip(scorer.predictors, scores, strict=True)):
        parts.append(tag("h3", letter(index, scorer), tag("bdi", predictor.name)))
        if scored is not None and scored.runs is not None:
            prediction = scored.prediction
            parts.append(speech("div.written", shortened(prediction.text, _MAX_CHARS), prediction.language))
        parts.append(prediction_cell(scored, None, _MAX_CHARS))
    return join(parts)


def _fields_view(entry: RowEntry) -> Markup:
    fields = (
        {"from": entry.origin}
        | entry.fields
        | ({codec_rows.TOKENS_FIELD: entry.codes} if entry.codes else {})
    )
    rows = []
    for name, value in list(fields.items())[:_MAX_FIELDS]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        rows.append(tag("tr", tag("th", shortened(name, 60)), tag("td", tag("bdi", shortened(text, 600)))))
    more = note(f"And {len(fields) - _MAX_FIELDS:,} more.") if len(fields) > _MAX_FIELDS else None
    return join(tag("table.fields", tag("tbody", rows)), more)


# The row as training sees it


def _training_tokens(model: Model, row: Row, *, is_timed: bool, detected: str | None) -> Markup:
    """The prompt and target of the row's first windows. `detected` is the language that the model chose."""
    assert row.cut is not None
    parts = []
    if slots_of(row.cut)["source_lang"] is None and detected is not None:
        row = with_slots(row, {"source_lang": detected})
        parts.append(note(f"The row names no language. This is with {detected}, which the model chose."))
    windows = _windows_of(model, row, is_timed)
    for number, window in enumerate(windows[:_NUM_WINDOWS_SHOWN], start=1):
        if len(windows) > 1 and window.cut is not None:
            parts.append(tag("h4", f"Window {number}, {window.cut.duration:.1f} s"))
        parts.append(_window_tokens(model, window))
    return join(parts, note("More windows follow.") if len(windows) > _NUM_WINDOWS_SHOWN else None)


def _windows_of(model: Model, row: Row, is_timed: bool) -> list[Row]:
    return list(itertools.islice(into_windows([row], model.max_seconds, is_timed), _NUM_WINDOWS_SHOWN + 1))


def _window_tokens(model: Model, window: Row) -> Markup:
    try:
        if window.cut is None:
            raise InputError(window.problem)
        tokens = screen(window.cut, model, for_training=True)
    except InputError as error:
        return problem(f"Training would leave this out: {error}")
    target = tokens.prompted_transcript[len(tokens.prompt) :]
    return join(_chips("prompt", model.tokenizer, tokens.prompt), _chips("target", model.tokenizer, target))


def _chips(kind: str, tokenizer: Tokenizer, ids: Sequence[int]) -> Markup:
    chips = (
        tag(
            "span.token" + ".special" * is_special,
            tag("bdi", text.replace(" ", "␣")),
            tag("small", " ".join(map(str, part))),
        )
        for text, part, is_special in _token_texts(tokenizer, ids)
    )
    return join(note(f"{kind.capitalize()}: {counted(len(ids), 'token')}"), tag(f"div.tokens.{kind}", chips))


def _token_texts(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[tuple[str, list[int], bool]]:
    """Text, the ids that spell it, and whether it is a special token. One character can take several."""
    utf8, text = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
    waiting: list[int] = []
    for end, token in enumerate(ids, start=1):
        content = tokenizer.bytes_of(token, keep_special=True)
        text, waiting = text + utf8.decode(content, final=end == len(ids)), [*waiting, token]
        if not utf8.getstate()[0]:
            yield text, waiting, content != tokenizer.bytes_of(token, keep_special=False)
            text, waiting = "", []


def _augmented(
    model: Model, row: Row, augmentation: Augmentation, media: MediaCache, *, is_timed: bool
) -> Markup:
    """The first window after a new random draw of the augmentation."""
    cut = _windows_of(model, row, is_timed)[0].cut
    if cut is None or cut.duration > model.max_seconds:
        return note("Training would not use this clip.")
    most = model.network.encoder.max_samples
    samples = augmentation.apply(load_audio(cut), np.random.default_rng(), most, keep_times=is_timed)
    changed = augmentation.changed
    settings = " ".join(f"data.{name}={value}" for name, value in changed.items()) or "no augmentation"
    return join(
        note("An example, with " if augmentation is EXAMPLE_AUGMENTATION else "With ", settings),
        tag("audio.augmented", src=media.sound(samples[None], SAMPLE_RATE), controls=""),
        draw_spectrogram(samples, SAMPLE_RATE, media),
        action("Augment again", "augment"),
    )


def choose_augmentation(given: Mapping[str, Any] | None, models: Sequence[Path]) -> Augmentation:
    """The one asked for, or else that of the last run among `models` that had one, or else an example."""
    for settings in [given] if given else map(_settings_of_run, reversed(models)):
        values: dict[str, Any] = {}
        for name, value in settings.items():
            require_choice(
                "An augmentation setting", name := name.removeprefix("data."), AUGMENTATION_SETTINGS
            )
            try:
                values[name] = value if name == "noise" else float(value)
            except (TypeError, ValueError):
                raise InputError(f"The augmentation {name} cannot be {value!r}. Give a number.") from None
        if (augmentation := Augmentation(DataSettings(**values))) or given:
            return augmentation
    return EXAMPLE_AUGMENTATION


def _settings_of_run(folder: Path) -> dict[str, Any]:
    if not (path := folder / "config.yaml").is_file():
        return {}
    try:
        settings = yaml.safe_load(read_text(path))["data"]
        return {name: settings[name] for name in AUGMENTATION_SETTINGS if settings.get(name) is not None}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Restore it, or give --augment.") from None
