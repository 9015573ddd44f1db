"""Cuts a recording whose transcript has been matched into the windows to keep and the spans to drop."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row, slots_of
from nemo_like.data.screening import require_reference
from nemo_like.data.sources import Data, parse_source
from nemo_like.errors import InputError
from nemo_like.files import PathLike, to_json
from nemo_like.inference.bulk import RowResult, joined_ranks, open_journal, transcribe_rows
from nemo_like.inference.inputs import input_rows, is_lasting_file, plain_source
from nemo_like.inference.options import DecodeOptions, named_files, requested_slots, take_options
from nemo_like.inference.outputs import claim_text_file, files_read
from nemo_like.inference.prepare import ready_model
from nemo_like.inference.results import Transcript
from nemo_like.logging import quietly, warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs
from nemo_like.text.alignment import TranscriptMatch, match_words
from nemo_like.text.segments import Word, divide, joined, spaced_words

_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 0.12, 2.0
# Of the pause on each side of a window, so that no word is clipped.
MARGIN_SECONDS = 0.5
# How much sound text is given up to cut beside a disagreement at a pause, rather than between two words.
_MAX_RETREAT_SECONDS = 3.0


@dataclass(frozen=True)
class Excerpt:
    start: float
    end: float
    text: str
    heard: str = ""
    # Why it is dropped. None if it is kept.
    reason: str | None = None


def _reason(matches: Sequence[TranscriptMatch]) -> str:
    faults = [match for match in matches if not match.agrees]
    written, heard = sum(len(m.text) for m in faults), sum(len(joined(m.recognized)) for m in faults)
    if 2 * min(written, heard) > max(written, heard):
        return "text and speech differ"
    return "text not spoken" if written > heard else "speech not in the text"


def _keepable(matches: Sequence[TranscriptMatch]) -> list[bool]:
    """Those that agree, less the few between a disagreement and the nearest pause."""
    pauses, reached = [], float("-inf")
    for match in matches:
        pauses.append(match.recognized[0].start - reached if match.recognized else None)
        reached = match.recognized[-1].end if match.recognized else reached
    # The pause before each match, and after the last. One that was not heard stands in the next pause.
    before = [float("inf")]
    for pause in reversed(pauses):
        before.append(before[-1] if pause is None else pause)
    before.reverse()

    keep = [match.agrees for match in matches]
    for fault in (index for index, match in enumerate(matches) if not match.agrees):
        for step in (-1, 1):
            given_up, index, seconds = [], fault + step, 0.0
            while 0 <= index < len(matches) and matches[index].agrees and seconds <= _MAX_RETREAT_SECONDS:
                if before[index + (step < 0)] >= _PAUSE_SECONDS:
                    break
                given_up.append(index)
                seconds += matches[index].recognized[-1].end - matches[index].recognized[0].start
                index += step
            for index in given_up if seconds <= _MAX_RETREAT_SECONDS else []:
                keep[index] = False
    return keep


def _windows(matches: Sequence[TranscriptMatch], fits: Callable[[Sequence[Word]], bool]) -> Iterator[Excerpt]:
    runs: list[list[Word]] = []
    for match in matches:
        word = Word(match.recognized[0].start, match.recognized[-1].end, match.text, 1.0)
        if not runs or word.start - runs[-1][-1].end >= _LONG_PAUSE_SECONDS:
            runs.append([])
        runs[-1].append(word)
    for part in (part for run in runs for part in divide(run, fits)):
        reason = None if fits(part) else "too long to cut"
        yield Excerpt(part[0].start, part[-1].end, joined(part), reason=reason)


def cut_excerpts(
    matches: Sequence[TranscriptMatch], span: tuple[float, float], fits: Callable[[Sequence[Word]], bool]
) -> list[Excerpt]:
    """In order, within the recording's `span`. `fits` says whether some words can be one window."""
    excerpts: list[Excerpt] = []
    for is_kept, group in itertools.groupby(
        zip(_keepable(matches), matches, strict=True), lambda pair: pair[0]
    ):
        run = [match for _, match in group]
        if is_kept:
            excerpts += _windows(run, fits)
            continue
        heard, text = (
            [word for match in run for word in match.recognized],
            "".join(match.text for match in run),
        )
        reached = excerpts[-1].end if excerpts else span[0]
        start, end = (heard[0].start, heard[-1].end) if heard else (reached, reached)
        excerpts.append(Excerpt(start, end, text.strip(), joined(heard), _reason(run)))

    # Each window grows into the pauses beside it, by at most half of one that it shares with other speech.
    spoken = [
        index
        for index, excerpt in enumerate(excerpts)
        if excerpt.reason is None or excerpt.end > excerpt.start
    ]
    middles = [(excerpts[a].end + excerpts[b].start) / 2 for a, b in itertools.pairwise(spoken)]
    for index, (earliest, latest) in zip(
        spoken, itertools.pairwise([span[0], *middles, span[1]]), strict=False
    ):
        if (window := excerpts[index]).reason is None:
            start, end = (
                max(window.start - MARGIN_SECONDS, earliest),
                min(window.end + MARGIN_SECONDS, latest),
            )
            excerpts[index] = Excerpt(
                start, end, window.text, reason=None if end > start else "text not spoken"
            )
    return excerpts


FORMAT_VERSION = 1
_MIN_MAX_SECONDS = 3.0
# What is true of a whole recording's row, but not of a window of it.
_NOT_INHERITED = ("id", "end", "timestamp", "pred_text", "truncated", "looped", "segments", "warning")


def _screened(model: Model, row: Row, overrides: dict[str, Any]) -> Row:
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


def _excerpts(model: Model, result: RowResult, transcript: Transcript, max_seconds: float) -> list[Excerpt]:
    cut, clip = result.row.cut, result.clip
    assert cut is not None and clip is not None
    slots = model.prompt.resolve({**clip.slots, "source_lang": transcript.language})
    max_tokens = model.max_tokens - len(model.prompt.encode(slots)) - 1

    def fits(words: Sequence[Word]) -> bool:
        is_brief = words[-1].end - words[0].start + 2 * MARGIN_SECONDS <= max_seconds
        return is_brief and len(model.tokenizer.encode(joined(words), transcript.language)) <= max_tokens

    # A row's offset counts samples, so a video's delay before its sound must come off again.
    shift = cut.start - clip.offset
    words = (word for segment in transcript.segments or () for word in spaced_words(segment))
    heard = [dataclasses.replace(word, start=word.start + shift, end=word.end + shift) for word in words]
    text = " ".join(model.prompt.plain_text(require_reference(cut), slots).split())
    return cut_excerpts(match_words(text, heard, transcript.language), (cut.start, cut.end), fits)


def _manifest_row(row: Row, language: str, window: Excerpt) -> dict[str, Any]:
    source = row.cut and plain_source(row.cut)
    assert source is not None
    start, end = math.ceil(window.start * 1000), math.floor(window.end * 1000)
    path = str(Path(source.source).absolute())
    own = {
        "audio_filepath": path,
        "offset": start / 1000,
        "duration": (end - start) / 1000,
        "text": window.text,
    }
    own |= {"lang": language} | {
        n: language for n in ("language", "source_lang", "target_lang") if n in row.portable
    }
    inherited = row.portable if "audio_filepath" in row.portable else {}
    return own | {name: value for name, value in inherited.items() if name not in (*own, *_NOT_INHERITED)}


def _gather(
    model: Model, results: Sequence[RowResult], max_seconds: float
) -> tuple[list[Any], dict[str, Any]]:
    windows: list[dict[str, Any]] = []
    dropped, seconds, num_failed = [], 0.0, 0
    for result in results:
        row, transcript, num_before = result.row, result.outcome, len(windows)
        if isinstance(transcript, Transcript) and result.clip is not None:
            seconds += result.clip.duration
            for excerpt in _excerpts(model, result, transcript, max_seconds):
                if excerpt.reason is None:
                    windows.append(_manifest_row(row, transcript.language, excerpt))
                else:
                    times = {"start": round(excerpt.start, 3), "end": round(excerpt.end, 3)}
                    dropped.append({"where": row.where, **dataclasses.asdict(excerpt), **times})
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
    """Writes `out` as a manifest of windows of the original audio, and returns what was kept and dropped."""
    named = named_files(settings)
    options: DecodeOptions = take_options(settings, timestamps="word")
    if options.audio_track or options.channel is not None:
        raise InputError("A manifest cannot name a track or channel. Save that one as a file of its own.")
    if not max_seconds >= _MIN_MAX_SECONDS:
        raise InputError(f"max_seconds cannot be {max_seconds}. Give {_MIN_MAX_SECONDS:g} or more.")
    data = dataclasses.replace(parse_source(data), makes_training_data=True)
    with quietly(quiet), joined_ranks(distributed) as ranks, input_rows([data], with_text=True) as rows:
        read = itertools.chain(named, files_read(model, [data], rows, with_text=True))
        outputs = Outputs("align", read, overwrite=overwrite or ranks.rank > 0)
        path = claim_text_file(outputs, out)
        loaded = ready_model(model, ranks.device(device))
        if loaded.prompt.default_task is not None:  # Only the words that are spoken can be aligned.
            loaded = dataclasses.replace(loaded, prompt=copy.copy(loaded.prompt))
            loaded.prompt.default_task = None
        overrides = dict(requested_slots(loaded, language, None, settings))
        rows = [_screened(loaded, row, overrides) for row in rows]
        with open_journal(path, loaded, options, overrides, ranks) as journal:
            results = transcribe_rows(
                loaded, rows, options, overrides=overrides, stage="Aligning", journal=journal, ranks=ranks
            )
            windows, report = _gather(loaded, results, min(max_seconds, loaded.max_seconds))
            if ranks.rank == 0 and windows:
                outputs.write_lines(path, map(to_json, windows))
    return report
