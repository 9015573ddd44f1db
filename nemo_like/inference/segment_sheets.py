"""Saves a sheet of a video's frames for each segment of its transcript."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nemo_like.audio.video import open_frames, tile_images
from nemo_like.data.cuts import Row
from nemo_like.errors import InputError
from nemo_like.files import PathLike, WriteError
from nemo_like.inference.outputs import checked_folder, distinct_names
from nemo_like.logging import Progress, warn
from nemo_like.overwriting import Outputs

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
