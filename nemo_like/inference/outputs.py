"""Where results go, and their form as text, JSON Lines or subtitles."""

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
from nemo_like.text.subtitles import subtitle_lines, timecode

SUBTITLES = ("srt", "vtt")
FORMATS = ("txt", "jsonl", *SUBTITLES)
_MAX_NAME_BYTES = 200


def choose_format(format: str | None, output: PathLike | None) -> str:
    suffix = Path(output or "").suffix.lower()[1:]
    format = format or {"json": "jsonl"}.get(suffix, suffix if suffix in FORMATS else "txt")
    require_choice("format", format, FORMATS)
    return format


def name_in(result: Mapping[str, Any]) -> str:
    return str(result.get("audio_filepath", result.get("id", "")))


def one_line(text: str) -> str:
    return printable(re.sub(r"\s+", " ", text))


def _text_lines(result: Mapping[str, Any], is_timed: bool) -> list[str]:
    if not is_timed:
        return [one_line(result["pred_text"].strip())]
    spans = [span for segment in result["segments"] for span in segment.get("words", [segment])]
    return [
        f"[{timecode(span['start'])} --> {timecode(span['end'])}] "
        + one_line(span.get("text") or span["word"])
        for span in spans
    ]


def format_lines(results: Sequence[dict[str, Any]], format: str, *, is_timed: bool = False) -> list[str]:
    """Text has a line for each input that succeeded: its name and a tab first, if there are several."""
    if format == "jsonl":
        return [to_json(result) for result in results]
    lines = []
    for result in (result for result in results if "pred_text" in result):
        if format in SUBTITLES:
            lines += subtitle_lines([*map(Segment.from_dict, result["segments"])], format)
        else:
            name = "" if len(results) == 1 else f"{printable(name_in(result))}\t"
            lines += [name + line for line in _text_lines(result, is_timed)]
    return lines


def distinct_names(rows: Sequence[Row]) -> list[str]:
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
    """Those of the model, the inputs and their rows. Nothing is listed until it is asked for."""
    if name := model.origin if isinstance(model, Model) else model:
        yield from model_files(name)
    for data in inputs:
        if not is_standard_input(data):
            yield from source_files(open_source(data, with_text=with_text), ())
    yield from (path for row in rows for path in audio_files(row))


def claim_text_file(outputs: Outputs, output: PathLike) -> Path:
    outputs.require_no_input(Path(output).expanduser())
    if is_media(Path(output)):  # As the shell makes of `--output *.wav`.
        raise InputError(f"The output {output} is named like a recording. Give a name such as results.jsonl.")
    return outputs.claim_file(output)


def write_results(outputs: Outputs, path: Path, results: Sequence[dict[str, Any]], lines: list[str]) -> None:
    """Earlier results are worth more than a list of failures."""
    if path.is_file() and all("error" in result for result in results):
        warn(f"every row failed, so {path} is left as it was.")
    else:
        outputs.write_lines(path, lines)


def checked_folder(folder: PathLike) -> Path:
    path = Path(folder).expanduser()
    require_writable(path / "file")
    return path


class Destination:
    """One file, or for the subtitles of several inputs a folder with a file for each."""

    def __init__(self, outputs: Outputs, output: PathLike | None, format: str, rows: Sequence[Row]) -> None:
        self._outputs, self._format, self._files = outputs, format, []
        path = None if output is None else Path(output).expanduser()
        is_subtitle_file = path is not None and path.suffix.lower()[1:] in SUBTITLES and not path.is_dir()
        names_folder = path is not None and (path.is_dir() or os.fspath(output or "").endswith(("/", os.sep)))
        if format not in SUBTITLES or not (names_folder or len(rows) > 1):
            self.path = None if path is None else claim_text_file(outputs, path)
            return
        if path is None or is_subtitle_file:
            raise InputError(
                f"{len(rows)} inputs need a subtitle file each. Give --output a folder for them."
            )
        self.path = checked_folder(path)
        self._files = [outputs.claim_file(path / f"{name}.{format}") for name in distinct_names(rows)]

    def prepare(self) -> None:
        if self.path is not None and self._files:
            self.path.mkdir(parents=True, exist_ok=True)

    def write(self, results: Sequence[dict[str, Any]], *, is_timed: bool) -> None:
        for file, result in zip(self._files, results, strict=False):
            if "error" not in result:
                self._outputs.write_lines(file, format_lines([result], self._format))
                result["subtitle_filepath"] = str(file)
        has_no_subtitles = self._format in SUBTITLES and any("error" in result for result in results)
        if self.path is not None and not self._files and not has_no_subtitles:
            lines = format_lines(results, self._format, is_timed=is_timed)
            write_results(self._outputs, self.path, results, lines)


_MAX_FRAMES, _MAX_SIDE = 6, 1600


def _save(outputs: Outputs, video: Path, segments: Sequence[dict[str, Any]], stem: Path) -> None:
    with open_frames(video) as frames:
        for number, segment in enumerate(segments, start=1):
            # About one a second, each from the middle of its share of the segment.
            count = int(np.clip(round(segment["end"] - segment["start"]), 1, _MAX_FRAMES))
            times = np.linspace(segment["start"], segment["end"], 2 * count + 1)[1::2].tolist()
            path = stem.with_name(f"{stem.name}-{number:04}.jpg")
            with outputs.file(path) as staging:
                tile_images(map(frames.at, times), max_side=_MAX_SIDE).save(staging, "JPEG", quality=85)
            segment["sheet"] = str(path)


def claim_sheets(outputs: Outputs, frames: PathLike, rows: Sequence[Row]) -> Path:
    """Returns the folder. How many sheets a row will have is not known yet, so all its numbers count."""
    folder, names = checked_folder(frames), set(distinct_names(rows))
    for path in folder.glob("*-[0-9][0-9][0-9][0-9]*.jpg"):
        if path.stem.rpartition("-")[0] in names:
            outputs.claim_file(path)
    return folder


def save_sheets(
    outputs: Outputs, folder: Path, rows: Sequence[Row], results: Sequence[dict[str, Any]]
) -> None:
    """Names each in its segment's `sheet`. An input with no pictures keeps its text, with a warning."""
    with Progress("Saving frames", len(rows)) as progress:
        for row, result, name in zip(rows, results, distinct_names(rows), strict=True):
            try:
                if "pred_text" in result and result["segments"]:
                    if row.audio_path is None:
                        raise InputError("It is not a video file.")
                    _save(outputs, Path(row.audio_path), result["segments"], folder / name)
            except WriteError:
                raise
            except InputError as error:
                warn(f"{row.where}: no frames were saved. {error}")
            progress.advance()
