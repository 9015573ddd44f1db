"""What the panel beside the tabs shows of the selected row: its sound, findings, predictions and fields."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import numpy as np
from lhotse.cut import Cut
from markupsafe import Markup

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import to_mono
from nemo_like.data import codec_rows
from nemo_like.data.cuts import Row, in_time_order
from nemo_like.data.loading import load_audio, load_channels
from nemo_like.errors import InputError
from nemo_like.logging import clock
from nemo_like.markup import Content, join, note, shortened, speech, tag, writing_direction
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.events import EventChannel, PageEvent, html_part
from nemo_like.viewer.media import MediaCache, draw_frames, draw_spectrogram, draw_waveform
from nemo_like.viewer.mend import with_text
from nemo_like.viewer.predictions import RowScorer
from nemo_like.viewer.reading import RowEntry
from nemo_like.viewer.render import letter, prediction_cell, problem, section
from nemo_like.viewer.state import Drawing, Session, Steps
from nemo_like.viewer.training_view import augmented_sound, training_tokens

_PARTS = ("sound", "frames", "about", "augmented", "fields")

# A longer clip is played in mono at 16 kHz, which takes a sixth of the memory of 48 kHz stereo.
_MAX_NATIVE_SAMPLES = 2**24
_MAX_SECONDS = 3_600
_BROWSER_RATES = range(3_000, 192_001)
_MAX_CHARS = 20_000
_MAX_FIELDS = 60


class RowPanel:
    """Lays out the panel, and draws all of it but the editor, which is the page's script's own."""

    def __init__(self, channel: EventChannel) -> None:
        self._workspace, self._scorer = channel.workspace, channel.workspace.scorer
        html_part("heading", note("Click a row or press ↓ to hear it."))
        html_part("sound")
        html_part("editor")
        *_, augmented, _ = (html_part(name) for name in _PARTS[1:])
        channel.listen(["show"], self._show, [], _PARTS)
        channel.listen(["hear"], self._hear, [], ["sound"])
        channel.listen(["edit"], self._after_edit, [], ["about"])
        channel.listen([augmented.click], self._augment_again, [], ["augmented"])

    def _show(self, session: Session, event: PageEvent) -> Drawing:
        session.selected = event.details["row"]
        return partial(self._row_steps, session, session.selected, event.details.get("cue"))

    def _hear(self, session: Session, event: PageEvent) -> Drawing:
        def steps() -> Steps:
            dataset, entry = session.find(event.details["row"])
            media, cue = self._workspace.media, event.details.get("cue")
            yield {"sound": _sound_view(media, dataset, dataset.row(entry), cue)}

        return steps

    def _after_edit(self, session: Session, event: PageEvent) -> Drawing | None:
        def steps() -> Steps:
            dataset, entry = session.find(event.details["row"])
            yield from self._about_steps(dataset, entry, dataset.row(entry))

        return steps if session.selected == event.details["row"] else None

    def _augment_again(self, session: Session, event: PageEvent) -> Drawing:
        def steps() -> Steps:
            dataset, entry = session.find(event.details["row"])
            yield {"augmented": self._augmented_view(dataset, dataset.row(entry))}

        return steps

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
        return training_tokens(predictor.model, row, is_timed=dataset.is_timed, detected=detected)

    def _about_view(self, dataset: EditableDataset, entry: RowEntry, row: Row) -> Markup:
        return join(
            section("Findings", lambda: _findings_view(dataset, entry, row)),
            section(None, lambda: _predictions_view(self._scorer, dataset, entry)),
            section("As training sees it", lambda: self._tokens_view(dataset, entry, row)),
        )

    def _augmented_view(self, dataset: EditableDataset, row: Row) -> Markup:
        def draw() -> Markup:
            model, workspace = self._scorer.models[-1].model, self._workspace
            return augmented_sound(
                model, row, workspace.augmentation, workspace.media, is_timed=dataset.is_timed
            )

        return section("After augmentation", draw)

    def _about_steps(self, dataset: EditableDataset, entry: RowEntry, row: Row) -> Steps:
        # Asked before it is drawn, since another job may transcribe the row just after.
        is_prepared = self._scorer.is_prepared(dataset, entry)
        yield {"about": self._about_view(dataset, entry, row)}
        if not is_prepared:
            self._scorer.prepare(dataset, [entry])
            yield {"about": self._about_view(dataset, entry, row)}

    def _row_steps(self, session: Session, key: str, cue: int | None) -> Steps:
        """Draws the quick parts first."""
        dataset, entry = session.find(key)
        media, row = self._workspace.media, dataset.row(entry)
        yield {
            "sound": _sound_view(media, dataset, row, cue),
            "fields": section("Fields", lambda: _fields_view(entry)),
        }
        if frames := section("Frames", lambda: draw_frames(row, media)):
            yield {"frames": frames}
        about = self._about_steps(dataset, entry, row)
        yield next(about)
        if self._scorer.models and row.cut is not None:
            yield {"augmented": self._augmented_view(dataset, row)}
        yield from about


# The sound


def _sound_view(media: MediaCache, dataset: EditableDataset, row: Row, cue: int | None) -> Markup:
    """Of the whole row, or of one of its cues alone."""
    if (cut := row.cut) is None:
        return problem(str(row.problem))
    return section(None, lambda: join(_sound(_stretch(cut, cue), media), _layout(dataset, row)))


def _stretch(cut: Cut, cue: int | None) -> Cut:
    if cue is None:
        return cut
    timed = in_time_order(cut)[cue]
    start, end = max(timed.start, 0), min(timed.end, cut.duration)
    if start >= end:
        raise InputError("This cue has no sound: it is empty, or lies outside the recording.")
    return cut.truncate(offset=start, duration=end - start)


def _sound(cut: Cut, media: MediaCache) -> Markup:
    samples, rate = playable_audio(cut)
    return join(
        tag("audio.segment", src=media.sound(samples, rate), controls=""),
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
        cell = tag("td", shortened(text, 600), dir=writing_direction(text))
        rows.append(tag("tr", tag("th", shortened(name, 60)), cell))
    more = note(f"And {len(fields) - _MAX_FIELDS:,} more.") if len(fields) > _MAX_FIELDS else None
    return join(tag("table.fields", tag("tbody", rows)), more)
