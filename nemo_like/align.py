"""`nemo-like align`: turns long recordings with untimed transcripts into short training rows.

The model transcribes each recording with word times, and the user's text is matched to those words. Stretches
where the two agree are cut into windows, which keep the user's text. The rest is dropped, and reported.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row, slots_of
from nemo_like.data.screening import require_reference
from nemo_like.data.sources import Data, parse_source
from nemo_like.errors import InputError
from nemo_like.files import PathLike, to_json
from nemo_like.inference.bulk import RowResult, joined_ranks, open_journal, transcribe_rows
from nemo_like.inference.inputs import input_rows, is_lasting_file, plain_source
from nemo_like.inference.options import MIX, named_files, requested_slots, take_options
from nemo_like.inference.outputs import claim_text_file, files_read
from nemo_like.inference.prepare import ready_model
from nemo_like.inference.results import SCORE_FIELDS, TRANSCRIPT_FIELDS, Transcript
from nemo_like.logging import quietly, warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs
from nemo_like.text.alignment import TranscriptMatch, match_words
from nemo_like.text.prompt import Slots
from nemo_like.text.segments import Word, divide, joined, spaced_words

FORMAT_VERSION = 1
_MIN_MAX_SECONDS = 3.0
_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 0.12, 2.0
# How much of the pause on each side a window takes, so that no word is clipped.
_MARGIN_SECONDS = 0.5
# How much good text is given up to cut beside a disagreement at a pause, rather than between two words.
_MAX_RETREAT_SECONDS = 3.0
# What is true of a whole recording's row, but not of a window of it.
_NOT_INHERITED = {"id", "end", "timestamp", *TRANSCRIPT_FIELDS, *SCORE_FIELDS} - {"language"}

# Says whether some words are few and brief enough to be one window.
_IsShortEnough = Callable[[Sequence[Word]], bool]


@dataclasses.dataclass(frozen=True)
class RecordingSpan:
    """A stretch of a recording with the user's text for it: a window to keep, or a span that is dropped.

    The field names are the keys of the report's `dropped`.
    """

    start: float
    end: float
    text: str
    # What the model recognised in a span that is dropped.
    heard: str = ""
    # Why it is dropped. None if it is kept.
    reason: str | None = None


def align(
    model: Model | PathLike,
    data: Data,
    out: PathLike,
    *,
    language: str | None = None,
    max_seconds: float = 20.0,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
    distributed: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Writes `out` as a manifest of windows of the original audio, and returns what was kept and dropped.

    `settings` are decoding options and prompt slots, as for `transcribe`.
    """
    named = named_files(settings)
    options = take_options(settings, timestamps="word")
    if options.audio_track or options.channel not in (None, MIX):
        raise InputError("A manifest cannot name a track or channel. Save that one as a file of its own.")
    if not max_seconds >= _MIN_MAX_SECONDS:
        raise InputError(f"max_seconds cannot be {max_seconds}. Give {_MIN_MAX_SECONDS:g} or more.")
    data = dataclasses.replace(parse_source(data), makes_training_data=True)
    with quietly(quiet), joined_ranks(distributed) as ranks, input_rows([data], with_text=True) as rows:
        read = itertools.chain(named, files_read(model, [data], rows, with_text=True))
        outputs = Outputs("align", read, overwrite=overwrite or ranks.rank > 0)
        path = claim_text_file(outputs, out)
        loaded = _without_saved_task(ready_model(model, ranks.device(device)))
        overrides = requested_slots(loaded, language, None, settings)
        rows = [_screened(loaded, row, overrides) for row in rows]
        with open_journal(path, loaded, options, overrides, ranks) as journal:
            # Training will hear the average of the channels, also of a call's.
            mixed = dataclasses.replace(options, channel=MIX)
            results = transcribe_rows(
                loaded, rows, mixed, overrides=overrides, stage="Aligning", journal=journal, ranks=ranks
            )
            windows, report = _windows_and_report(loaded, results, min(max_seconds, loaded.max_seconds))
            if ranks.rank == 0 and windows:
                outputs.write_lines(path, map(to_json, windows))
    return report


def _without_saved_task(model: Model) -> Model:
    """A model that translates by default must transcribe here: only spoken words can be aligned."""
    if model.prompt.default_task is None:
        return model
    prompt = copy.copy(model.prompt)
    prompt.default_task = None
    return dataclasses.replace(model, prompt=prompt)


def _screened(model: Model, row: Row, overrides: Slots) -> Row:
    """The row, with a problem if it cannot be aligned."""
    if row.cut is None or row.problem:
        return row
    try:
        if not require_reference(row.cut).strip():
            raise InputError("its transcript is empty. Add the text that is spoken.")
        source = plain_source(row.cut)
        if source is None or not is_lasting_file(source) or row.cut.num_channels != len(source.channels):
            raise InputError("its audio is not a file that a manifest can point into. Save it as one.")
        slots = model.prompt.resolve(slots_of(row.cut, overrides))
        if slots["source_lang"] not in (None, slots["target_lang"]):
            raise InputError("its text is a translation. Give the words that are spoken.")
    except InputError as error:
        return dataclasses.replace(row, problem=str(error))
    return row


def _windows_and_report(
    model: Model, results: Sequence[RowResult], max_seconds: float
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    windows: list[dict[str, Any]] = []
    dropped, seconds, num_failed = [], 0.0, 0
    for result in results:
        row, transcript, num_before = result.row, result.outcome, len(windows)
        if isinstance(transcript, Transcript) and result.clip is not None:
            seconds += result.clip.duration
            for span in _align_recording(model, result, transcript, max_seconds):
                if span.reason is None:
                    windows.append(_manifest_row(row, transcript.language, span))
                else:
                    times = {"start": round(span.start, 3), "end": round(span.end, 3)}
                    dropped.append({"where": row.where, **dataclasses.asdict(span), **times})
            if len(windows) == num_before:
                warn(f"{row.where}: none of its text matches the speech. Check the pairing, and --language.")
        num_failed += len(windows) == num_before
    kept = sum(window["duration"] for window in windows)
    return windows, {
        "format_version": FORMAT_VERSION,
        "num_recordings": len(results),
        "num_failed": num_failed,
        "num_windows": len(windows),
        "audio_hours": round(seconds / 3600, 6),
        "kept_hours": round(kept / 3600, 6),
        "kept_percent": round(100 * kept / seconds, 2) if seconds else None,
        "dropped": dropped,
    }


def _align_recording(
    model: Model, result: RowResult, transcript: Transcript, max_seconds: float
) -> list[RecordingSpan]:
    cut, clip = result.row.cut, result.clip
    assert cut is not None and clip is not None
    slots = model.prompt.resolve({**clip.slots, "source_lang": transcript.language})
    max_tokens = model.max_tokens - len(model.prompt.encode(slots)) - 1

    def is_short_enough(words: Sequence[Word]) -> bool:
        is_brief = words[-1].end - words[0].start + 2 * _MARGIN_SECONDS <= max_seconds
        return is_brief and len(model.tokenizer.encode(joined(words), transcript.language)) <= max_tokens

    # A row's offset counts samples, so a video's delay before its sound must come off again.
    shift = cut.start - clip.offset
    words = (word for segment in transcript.segments or () for word in spaced_words(segment))
    recognized = [dataclasses.replace(word, start=word.start + shift, end=word.end + shift) for word in words]
    text = " ".join(model.prompt.plain_text(require_reference(cut), slots).split())
    return cut_into_spans(
        match_words(text, recognized, transcript.language), (cut.start, cut.end), is_short_enough
    )


def _manifest_row(row: Row, language: str, window: RecordingSpan) -> dict[str, Any]:
    source = row.cut and plain_source(row.cut)
    assert source is not None
    start, end = math.ceil(window.start * 1000), math.floor(window.end * 1000)
    own = {
        "audio_filepath": str(Path(source.source).absolute()),
        "offset": start / 1000,
        "duration": (end - start) / 1000,
        "text": window.text,
        "lang": language,
    }
    own |= {name: language for name in ("language", "source_lang", "target_lang") if name in row.portable}
    inherited = row.portable if "audio_filepath" in row.portable else {}
    return own | {name: value for name, value in inherited.items() if name not in (*own, *_NOT_INHERITED)}


# Where to cut


def cut_into_spans(
    matches: Sequence[TranscriptMatch], bounds: tuple[float, float], is_short_enough: _IsShortEnough
) -> list[RecordingSpan]:
    """All of a transcript, in order, as windows to keep and spans to drop. `bounds` are the audio's."""
    spans: list[RecordingSpan] = []
    for is_kept, group in itertools.groupby(zip(_keepable(matches), matches, strict=True), itemgetter(0)):
        run = [match for _, match in group]
        if is_kept:
            spans += _kept_windows(run, is_short_enough)
        else:
            spans.append(_dropped_span(run, spans[-1].end if spans else bounds[0]))
    return _with_margins(spans, bounds)


def _keepable(matches: Sequence[TranscriptMatch]) -> list[bool]:
    """Those that agree, less the few between a disagreement and the nearest pause."""
    pauses, keep = _pauses(matches), [match.agrees for match in matches]
    for fault in (index for index, match in enumerate(matches) if not match.agrees):
        for step in (-1, 1):
            given_up, index, seconds = [], fault + step, 0.0
            while 0 <= index < len(matches) and matches[index].agrees and seconds <= _MAX_RETREAT_SECONDS:
                if pauses[index + (step < 0)] >= _PAUSE_SECONDS:
                    break
                given_up.append(index)
                seconds += matches[index].recognized[-1].end - matches[index].recognized[0].start
                index += step
            for index in given_up if seconds <= _MAX_RETREAT_SECONDS else []:
                keep[index] = False
    return keep


def _pauses(matches: Sequence[TranscriptMatch]) -> list[float]:
    """The seconds before each match, and after the last. Unspoken text stands in the next pause."""
    own, reached = [], -math.inf
    for match in matches:
        own.append(match.recognized[0].start - reached if match.recognized else None)
        reached = match.recognized[-1].end if match.recognized else reached
    pauses = [math.inf]
    for pause in reversed(own):
        pauses.append(pauses[-1] if pause is None else pause)
    return pauses[::-1]


def _kept_windows(
    matches: Sequence[TranscriptMatch], is_short_enough: _IsShortEnough
) -> Iterator[RecordingSpan]:
    runs: list[list[Word]] = []
    for match in matches:
        word = Word(match.recognized[0].start, match.recognized[-1].end, match.text, 1.0)
        if not runs or word.start - runs[-1][-1].end >= _LONG_PAUSE_SECONDS:
            runs.append([])
        runs[-1].append(word)
    for words in (words for run in runs for words in divide(run, is_short_enough)):
        reason = None if is_short_enough(words) else "too long to cut"
        yield RecordingSpan(words[0].start, words[-1].end, joined(words), reason=reason)


def _dropped_span(matches: Sequence[TranscriptMatch], previous_end: float) -> RecordingSpan:
    faults = [match for match in matches if not match.agrees]
    written, spoken = sum(len(m.text) for m in faults), sum(len(joined(m.recognized)) for m in faults)
    if 2 * min(written, spoken) > max(written, spoken):
        reason = "text and speech differ"
    else:
        reason = "text not spoken" if written > spoken else "speech not in the text"
    words = [word for match in matches for word in match.recognized]
    start, end = (words[0].start, words[-1].end) if words else (previous_end, previous_end)
    return RecordingSpan(start, end, "".join(match.text for match in matches).strip(), joined(words), reason)


def _with_margins(spans: Sequence[RecordingSpan], bounds: tuple[float, float]) -> list[RecordingSpan]:
    """Each window grows into the pauses beside it, by at most half of one that borders other speech."""
    grown = list(spans)
    spoken = [index for index, span in enumerate(spans) if span.reason is None or span.end > span.start]
    middles = [(spans[a].end + spans[b].start) / 2 for a, b in itertools.pairwise(spoken)]
    limits = itertools.pairwise([bounds[0], *middles, bounds[1]])
    for index, (earliest, latest) in zip(spoken, limits, strict=False):
        if (span := spans[index]).reason is None:
            start, end = max(span.start - _MARGIN_SECONDS, earliest), min(span.end + _MARGIN_SECONDS, latest)
            grown[index] = RecordingSpan(
                start, end, span.text, reason=None if end > start else "text not spoken"
            )
    return grown
