"""Writes result rows as text, JSON Lines or subtitles, with sheets of a video's frames if they are asked for.

Every path is claimed before any audio is decoded, so a job never ends by finding that it may not write.
"""

import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nemo_like.audio.video import open_frames, tile_images
from nemo_like.data.cuts import Row, audio_files
from nemo_like.data.sources import Data, open_source
from nemo_like.data.sources.paths import is_media
from nemo_like.data.sources.reading import source_files
from nemo_like.errors import InputError, require_choice
from nemo_like.files import PathLike, WriteError, require_writable, to_json
from nemo_like.formats.load import model_files
from nemo_like.inference.inputs import is_standard_input
from nemo_like.logging import Progress, printable, warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs
from nemo_like.text.segments import Segment
from nemo_like.text.subtitles import channel_name, subtitle_lines, timecode
from nemo_like.text.words import with_leading_space

SUBTITLES = ("srt", "vtt")
_FORMATS = ("txt", "jsonl", *SUBTITLES)
_MAX_NAME_BYTES = 200
_MAX_SHEET_FRAMES, _MAX_SHEET_SIDE = 6, 1600


class Destination:
    """Where `transcribe` writes: one file or a folder of subtitles, and a folder for any sheets of frames."""

    def __init__(
        self,
        outputs: Outputs,
        rows: Sequence[Row],
        output: PathLike | None,
        format: str,
        frames: PathLike | None,
    ) -> None:
        self._outputs, self._rows, self._format = outputs, rows, format
        self._subtitle_files: list[Path] = []
        path = None if output is None else Path(output).expanduser()
        is_subtitle_file = path is not None and path.suffix.lower()[1:] in SUBTITLES and not path.is_dir()
        names_folder = path is not None and (path.is_dir() or os.fspath(output or "").endswith(("/", os.sep)))
        if format not in SUBTITLES or not (names_folder or len(rows) > 1):
            self.path = None if path is None else claim_text_file(outputs, path)
        elif path is None or is_subtitle_file:
            raise InputError(
                f"{len(rows)} inputs need a subtitle file each. Give --output a folder for them."
            )
        else:
            self.path = _writable_folder(path)
            self._subtitle_files = [outputs.claim_file(path / f"{n}.{format}") for n in _distinct_names(rows)]
        self._sheet_folder = None if frames is None else self._claim_sheets(frames)

    def make_folder(self) -> None:
        """A folder of subtitles holds the job's journal, so it must exist before decoding begins."""
        if self.path is not None and self._subtitle_files:
            self.path.mkdir(parents=True, exist_ok=True)

    def write(self, results: Sequence[dict[str, Any]], *, is_timed: bool, has_turns: bool) -> None:
        """Adds `subtitle_filepath` to each result that gets one, and `sheet` to each such segment."""
        if self._sheet_folder is not None:
            self._write_sheets(self._sheet_folder, results)
        for file, result in zip(self._subtitle_files, results, strict=False):
            if "error" not in result:
                self._outputs.write_lines(file, format_lines([result], self._format))
                result["subtitle_filepath"] = str(file)
        has_no_subtitles = self._format in SUBTITLES and any("error" in result for result in results)
        if self.path is not None and not self._subtitle_files and not has_no_subtitles:
            write_results(
                self._outputs, self.path, results, self._format, is_timed=is_timed, has_turns=has_turns
            )

    def _claim_sheets(self, frames: PathLike) -> Path:
        """How many sheets a row will have is not known yet, so every file that could be one is claimed."""
        folder, names = _writable_folder(frames), set(_distinct_names(self._rows))
        for path in folder.glob("*-[0-9][0-9][0-9][0-9]*.jpg"):
            if path.stem.rpartition("-")[0] in names:
                self._outputs.claim_file(path)
        return folder

    def _write_sheets(self, folder: Path, results: Sequence[dict[str, Any]]) -> None:
        """An input with no pictures keeps its text, with a warning."""
        with Progress("Saving frames", len(self._rows)) as progress:
            for row, result, name in zip(self._rows, results, _distinct_names(self._rows), strict=True):
                try:
                    if "pred_text" in result and result["segments"]:
                        self._write_sheets_of(row, result["segments"], folder / name)
                except WriteError:
                    raise
                except InputError as error:
                    warn(f"{row.where}: no frames were saved. {error}")
                progress.advance()

    def _write_sheets_of(self, row: Row, segments: Sequence[dict[str, Any]], stem: Path) -> None:
        if row.audio_path is None:
            raise InputError("It is not a video file.")
        with open_frames(Path(row.audio_path)) as frames:
            for number, segment in enumerate(segments, start=1):
                # About one a second, each from the middle of its part of the segment.
                count = int(np.clip(round(segment["end"] - segment["start"]), 1, _MAX_SHEET_FRAMES))
                times = np.linspace(segment["start"], segment["end"], 2 * count + 1)[1::2].tolist()
                path = stem.with_name(f"{stem.name}-{number:04}.jpg")
                with self._outputs.file(path) as staging:
                    tile_images(map(frames.at, times), max_side=_MAX_SHEET_SIDE).save(
                        staging, "JPEG", quality=85
                    )
                segment["sheet"] = str(path)


def _writable_folder(folder: PathLike) -> Path:
    path = Path(folder).expanduser()
    require_writable(path / "file")
    return path


def _distinct_names(rows: Sequence[Row]) -> list[str]:
    """A file name for each row, with no suffix. They differ also on a disk that ignores letter case."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    def cleaned(name: str) -> str:
        name = re.sub(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|\ud800-\udfff]', "_", name).lstrip(".-")
        return name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore") or "audio"

    paths = [PurePosixPath((name_in(row.fields) or row.audio_path or "").replace("\\", "/")) for row in rows]
    stems = Counter(folded(cleaned(path.stem)) for path in paths)
    names, taken, numbers = [], set(), Counter[str]()
    for path in paths:
        name = wanted = cleaned(
            path.stem if stems[folded(cleaned(path.stem))] == 1 else f"{path.parent.name}-{path.stem}"
        )
        while folded(name) in taken:
            numbers[folded(wanted)] += 1
            name = f"{wanted}-{numbers[folded(wanted)] + 1}"
        taken.add(folded(name))
        names.append(name)
    return names


def files_read(
    model: Model | PathLike | None, inputs: Sequence[Data], rows: Sequence[Row], *, with_text: bool
) -> Iterator[PathLike]:
    """The files of the model, the inputs and their rows, listed lazily. No output may replace one."""
    if name := model.origin if isinstance(model, Model) else model:
        yield from model_files(name)
    for data in inputs:
        if not is_standard_input(data):
            yield from source_files(open_source(data, with_text=with_text), ())
    yield from (path for row in rows for path in audio_files(row))


def claim_text_file(outputs: Outputs, output: PathLike) -> Path:
    """Raises InputError unless a command may write its results there."""
    outputs.require_no_input(Path(output).expanduser())
    if is_media(Path(output)):  # As the shell makes of `--output *.wav`.
        raise InputError(f"The output {output} is named like a recording. Give a name such as results.jsonl.")
    return outputs.claim_file(output)


def write_results(
    outputs: Outputs,
    path: Path,
    results: Sequence[dict[str, Any]],
    format: str,
    *,
    is_timed: bool = False,
    has_turns: bool = False,
) -> None:
    """Leaves a file as it is if every row failed: earlier results are worth more than a list of failures."""
    if path.is_file() and all("error" in result for result in results):
        warn(f"every row failed, so {path} is left as it was.")
    else:
        outputs.write_lines(path, format_lines(results, format, is_timed=is_timed, has_turns=has_turns))


# The formats


def choose_format(format: str | None, output: PathLike | None) -> str:
    """`format`, or else the one that the output's suffix names, or else `txt`."""
    suffix = Path(output or "").suffix.lower()[1:]
    format = format or {"json": "jsonl"}.get(suffix, suffix if suffix in _FORMATS else "txt")
    require_choice("format", format, _FORMATS)
    return format


def format_lines(
    results: Sequence[dict[str, Any]], format: str, *, is_timed: bool = False, has_turns: bool = False
) -> list[str]:
    """The lines of an output. In `txt`, an input that failed has none, and several are each led by a name.

    A row may have `segments` of its own, so `txt` reads them only for times or turns.
    """
    if format == "jsonl":
        return [to_json(result) for result in results]
    lines = []
    for result in (result for result in results if "pred_text" in result):
        if format in SUBTITLES:
            lines += subtitle_lines([*map(Segment.from_dict, result["segments"])], format)
        else:
            name = "" if len(results) == 1 else f"{printable(name_in(result))}\t"
            lines += [name + line for line in _text_lines(result, is_timed, has_turns)]
    return lines


def _text_lines(result: Mapping[str, Any], is_timed: bool, has_turns: bool) -> list[str]:
    def label(segment: Mapping[str, Any]) -> str:
        return f"{channel_name(segment['channel'])}: " if "channel" in segment else ""

    segments = (result.get("segments") or []) if is_timed or has_turns else []
    if is_timed:
        spans = [(span, label(segment)) for segment in segments for span in segment.get("words", [segment])]
        return [
            f"[{timecode(span['start'])} --> {timecode(span['end'])}] {lead}"
            + one_line(span.get("text") or span["word"])
            for span, lead in sorted(spans, key=lambda pair: pair[0]["start"])
        ]
    if not any(map(label, segments)):
        return [one_line(result["pred_text"].strip())]
    return [
        lead + one_line("".join(with_leading_space(segment["text"]) for segment in turn).strip())
        for lead, turn in itertools.groupby(segments, label)
    ]


def name_in(result: Mapping[str, Any]) -> str:
    return str(result.get("audio_filepath", result.get("id", "")))


def one_line(text: str) -> str:
    return printable(re.sub(r"\s+", " ", text))
