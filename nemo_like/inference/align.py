"""Turns long recordings with untimed transcripts into training rows."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row, slots_of
from nemo_like.data.screening import require_reference
from nemo_like.data.sources import Data, parse_source
from nemo_like.errors import InputError
from nemo_like.files import PathLike, to_json
from nemo_like.inference.devices import ready_model
from nemo_like.inference.excerpts import MARGIN_SECONDS, Excerpt, cut_excerpts
from nemo_like.inference.inputs import input_rows, is_lasting_file, plain_source
from nemo_like.inference.journal import open_journal
from nemo_like.inference.options import DecodeOptions, named_files, requested_slots, take_options
from nemo_like.inference.outputs import claim_text_file, files_read
from nemo_like.inference.passages import Transcript
from nemo_like.inference.ranks import joined_ranks
from nemo_like.inference.results import Result, transcribe_rows
from nemo_like.logging import quietly, warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs
from nemo_like.text.alignment import match_words
from nemo_like.text.segments import Word, joined, spaced_words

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


def _excerpts(model: Model, result: Result, transcript: Transcript, max_seconds: float) -> list[Excerpt]:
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


def _gather(model: Model, results: Sequence[Result], max_seconds: float) -> tuple[list[Any], dict[str, Any]]:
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
