"""Decodes every row of a source, and says what is wrong with it."""

import dataclasses
import hashlib
import itertools
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nemo_like.check.dataset import DatasetChecks, histogram, padding_percent
from nemo_like.check.model import NUM_RANKED, Ranking, model_faults
from nemo_like.data.cuts import WHERE_FIELD, Row
from nemo_like.data.faults import Examined, examine, finding
from nemo_like.data.packing import into_windows
from nemo_like.data.sources import Data, Source, open_source, parse_source
from nemo_like.data.sources.reading import source_files, with_progress
from nemo_like.errors import InputError
from nemo_like.files import PathLike, staged_file, to_json
from nemo_like.inference.outputs import claim_text_file, files_read
from nemo_like.inference.prepare import ready_model
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs

FORMAT_VERSION = 1
# Whisper's, for when no model is given.
_WINDOW_SECONDS = 30.0
_ROW_NUMBER = re.compile(r" row (\d+)$")


def _examined(source: Source) -> Iterator[Examined]:
    return with_progress(source, examine, "Checking")


def _with_model(examined: Examined, model: Model, windows: list[Any]) -> Examined:
    row, findings = examined.row, examined.findings
    # What is wrong with the text has been said, and would only be said again.
    if any(found.kind in ("missing_text", "past_end") for found in findings):
        windows = []
    added = [finding(row, *fault) for fault in model_faults(model, row.cut, windows)]
    if any(found.kind == "too_long" for found in added):
        findings = [found for found in findings if found.kind != "untimed_text"]
    return dataclasses.replace(examined, findings=findings + added)


def _row_number(where: str, index: int) -> int:
    return int(match[1]) if (match := _ROW_NUMBER.search(where)) else index + 1


def check(
    data: Data,
    model: Model | PathLike | None = None,
    *,
    against: Data | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    language: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """The object that `nemo-like check --json` prints. `output` receives the rows that have no error."""
    spec = parse_source(data)
    spec = spec if language is None else dataclasses.replace(spec, language=language)
    source = open_source(spec, with_text=True, for_training=True)
    others = [] if against is None else [open_source(parse_source(against, "against"), with_text=True)]
    seconds, window_seconds, num_rows, num_good = array("d"), array("d"), 0, 0
    read = itertools.chain(files_read(model, [], [], with_text=True), *map(source_files, [source, *others]))
    outputs = Outputs("check", read, overwrite=overwrite)
    if output is not None and claim_text_file(outputs, output).suffix.lower() in (".csv", ".tsv", ".gz"):
        raise InputError(f"The output {output} cannot be JSON Lines. Give a name such as good.jsonl.")
    with ExitStack() as stack:
        write = None
        loaded = None if model is None else ready_model(model, device)
        ranking = None if loaded is None else Ranking(loaded)
        max_seconds = _WINDOW_SECONDS if loaded is None else loaded.max_seconds
        survey = DatasetChecks(examined for other in others for examined in _examined(other))
        for examined in _examined(source):
            row = examined.row
            windows = [part.cut for part in into_windows([row], max_seconds, False) if part.cut is not None]
            # A row that is too long is still worth ranking.
            is_ranked = examined.is_good
            if loaded is not None and row.cut is not None:
                examined = _with_model(examined, loaded, windows)
            index = survey.add(examined)
            if ranking is not None and is_ranked:
                ranking.add(index, row)
            if output is not None and examined.is_good:
                # Begun only now, so that earlier rows are not replaced by none.
                write = write or stack.enter_context(rows_file(outputs, Path(output).expanduser()))
                write(row)
            num_rows, num_good = num_rows + 1, num_good + examined.is_good
            seconds.extend([] if row.cut is None else [row.cut.duration])
            window_seconds.extend(
                cut.duration for cut in windows if examined.is_good and cut.duration <= max_seconds
            )
        if not num_rows:
            raise InputError(f"{spec.label} has no rows. Give a source that has some.")
    if output is not None and not num_good:
        warn(f"no row is good, so {output} was not written.")
    ranked = [] if ranking is None else ranking.finish()
    for index, entry, stands_out in ranked:
        if stands_out:
            heard = f"its text fits its audio poorly: the model hears {entry['pred_text']!r}. Listen to it."
            survey.note(index, "poor_fit", heard)
    findings = [
        {"row": _row_number(found.where, index), **vars(found)} for index, found in survey.indexed_findings()
    ]
    num_errors = sum(found["severity"] == "error" for found in findings)
    report = {
        "format_version": FORMAT_VERSION,
        "num_rows": num_rows,
        "num_good_rows": num_good,
        "num_errors": num_errors,
        "num_warnings": len(findings) - num_errors,
        "hours": sum(seconds) / 3600,
        **survey.totals(),
        "durations": histogram(np.array(seconds)),
        "padding": padding_percent(np.array(window_seconds)),
        "findings": findings,
    }
    if ranking is None:
        return report
    worst = [{"row": _row_number(entry["where"], index), **entry} for index, entry, _ in ranked[:NUM_RANKED]]
    return report | {"least_fitting": worst}


_SUFFIXES = {b"RIFF": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"ID3": ".mp3", b"\xff": ".mp3"}


def _saved(audio: bytes, folder: Path) -> str:
    suffix = next((suffix for magic, suffix in _SUFFIXES.items() if audio.startswith(magic)), ".audio")
    path = folder / (hashlib.sha256(audio).hexdigest()[:24] + suffix)
    if not path.exists():
        with staged_file(path) as staging:
            staging.write_bytes(audio)
    return str(path)


def _stored(value: Any, folder: Path) -> Any:
    """A cut as JSON, with the audio that it holds in memory saved in `folder`."""
    if isinstance(value, dict) and {"type", "source", "channels"} <= value.keys():
        source = value["source"]
        path = _saved(source, folder) if isinstance(source, bytes) else str(Path(source).absolute())
        return value | {"type": "file", "source": path}
    if isinstance(value, dict):
        return {name: _stored(item, folder) for name, item in value.items() if name != WHERE_FIELD}
    if isinstance(value, list | tuple):
        return [_stored(item, folder) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _as_manifest_row(row: Row, folder: Path) -> dict[str, Any]:
    if row.portable:
        return row.portable
    assert row.cut is not None
    cut = _stored(row.cut.to_dict(), folder)
    if "audio_filepath" not in cut.get("custom", {}) or "type" in row.fields or len(cut["supervisions"]) != 1:
        return cut
    times = {"offset": cut["start"], "duration": cut["duration"]}
    text = {"text": cut["supervisions"][0].get("text")}
    return cut["custom"] | times | text | {"audio_filepath": cut["recording"]["sources"][0]["source"]}


@contextmanager
def rows_file(outputs: Outputs, path: Path) -> Iterator[Callable[[Row], None]]:
    """Yields a function to call with each row to write."""
    folder = path.absolute().with_name(f"{path.stem}_audio")
    with outputs.file(path) as staging, staging.open("w", encoding="utf-8", newline="\n") as file:
        yield lambda row: print(to_json(_as_manifest_row(row, folder)), file=file)
