"""One row in full: its sound, predictions, fields and frames."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from lhotse.cut import Cut
from markupsafe import Markup

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import to_mono
from nemo_like.data import codec_rows
from nemo_like.data.cuts import Row
from nemo_like.data.loading import load_audio, load_channels
from nemo_like.logging import clock
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.markup import Content, action, join, note, problem, shortened, speech, tag
from nemo_like.viewer.media import Media
from nemo_like.viewer.pictures import spectrogram, waveform
from nemo_like.viewer.row_table import (
    audio_name,
    edit_badges,
    letter,
    prediction_cell,
    seconds_text,
    text_cell,
)
from nemo_like.viewer.scans import explain
from nemo_like.viewer.session import Workspace

# A longer clip is played as the models hear it, which takes a sixth of the memory of 48 kHz stereo.
_MAX_NATIVE_SAMPLES = 2**24
_MAX_SECONDS = 3_600
_BROWSER_RATES = range(3_000, 192_001)
_MAX_CHARS = 20_000
_MAX_FIELDS = 60


def section(title: Content, build: Callable[[], Content]) -> Markup:
    """What goes wrong in one section shows in its place, and leaves the others."""
    try:
        content = build()
    except Exception as error:
        content = problem(explain(error))
    return tag("section", tag("h3", title) if title else None, content) if content else Markup()


def heard(cut: Cut) -> tuple[np.ndarray, int]:
    """Samples (channels, time) and their rate."""
    if cut.duration > _MAX_SECONDS:
        cut = cut.truncate(duration=_MAX_SECONDS)
    if cut.num_samples * cut.num_channels > _MAX_NATIVE_SAMPLES or cut.sampling_rate not in _BROWSER_RATES:
        return load_audio(cut)[None], SAMPLE_RATE
    samples = load_channels(cut)
    return samples if len(samples) <= 2 else to_mono(samples, cut.sampling_rate)[None], cut.sampling_rate


def _sound(cut: Cut, media: Media) -> Markup:
    samples, rate = heard(cut)
    return join(
        tag("audio.segment", src=media.sound(samples, rate), controls="", autoplay=""),
        waveform(samples, rate),
        spectrogram(to_mono(samples, rate), rate, media),
        note(f"This is the first hour of {clock(cut.duration)}.") if cut.duration > _MAX_SECONDS else None,
    )


def _layout(corpus: Corpus, row: Row) -> Markup | None:
    if row.audio_path or not codec_rows.has_tokens(row.fields):
        return None
    codec, _, layout = codec_rows.read_codes(row.fields, corpus.source.spec.codec)
    return tag("p.note.layout", f"Decoded by {Path(codec.name).name} from {layout}.")


def heading(entry: Entry) -> Markup:
    length = "" if entry.duration is None else seconds_text(entry.duration)
    about = " · ".join(filter(None, [audio_name(entry), length]))
    return tag("h2", tag("span", f"Row {entry.number:,}"), tag("bdi.meta", about))


def sound_view(workspace: Workspace, corpus: Corpus, entry: Entry, row: Row) -> Markup:
    if (cut := row.cut) is None:
        return join(heading(entry), problem(str(row.problem)))
    return join(
        heading(entry), section(None, lambda: join(_sound(cut, workspace.media), _layout(corpus, row)))
    )


def edit_status(corpus: Corpus, entry: Entry) -> Markup:
    edit = corpus.edit_of(entry)
    marks = [note(f"Keep a line for each of its {entry.num_cues} timed cues.")] * (entry.num_cues > 1)
    if edit.text is not None or edit.excluded:
        marks.append(tag("div.line", tag("div", edit_badges(edit)), action("Undo edits", "undo")))
    if edit.text is not None:
        marks += [note("Saved. The source has:"), text_cell(entry.text, entry.language, _MAX_CHARS)]
    return join(marks)


def predictions_view(workspace: Workspace, corpus: Corpus, entry: Entry) -> Markup:
    parts: list[Content] = []
    verdicts = workspace.judge.verdicts(corpus, entry)
    for index, (predictor, verdict) in enumerate(zip(workspace.judge.predictors, verdicts, strict=True)):
        parts.append(tag("h3", letter(index, workspace), tag("bdi", predictor.name)))
        if verdict is not None and verdict.runs is not None:
            prediction = verdict.prediction
            parts.append(speech("div.written", shortened(prediction.text, _MAX_CHARS), prediction.language))
        parts.append(prediction_cell(verdict, None, _MAX_CHARS))
    return join(parts)


def findings_view(corpus: Corpus, entry: Entry) -> Markup:
    found = [] if entry.problem else corpus.findings.of_row(entry)
    return join(
        tag("p.finding", tag(f"span.badge.{one.severity}", one.severity), one.message) for one in found
    )


def fields_view(entry: Entry) -> Markup:
    fields = (
        {"from": entry.where} | entry.fields | ({codec_rows.TOKENS_FIELD: entry.codes} if entry.codes else {})
    )
    rows = []
    for name, value in list(fields.items())[:_MAX_FIELDS]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        rows.append(tag("tr", tag("th", shortened(name, 60)), tag("td", tag("bdi", shortened(text, 600)))))
    more = note(f"And {len(fields) - _MAX_FIELDS:,} more.") if len(fields) > _MAX_FIELDS else None
    return join(tag("table.fields", tag("tbody", rows)), more)
