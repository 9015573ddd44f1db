"""Reads a video as steps that each have a picture and its sound, and tiles pictures into contact sheets."""

import base64
import io
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from PIL import Image, ImageOps

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import SampleBuffer
from nemo_like.audio.containers import open_container, sound_delay, start_time_of, video_stream
from nemo_like.audio.io import read_blocks
from nemo_like.errors import InputError, first_line, require_at_least
from nemo_like.files import PathLike
from nemo_like.logging import warn

_MIN_SAMPLES = SAMPLE_RATE // 10

# Containers round times to the millisecond.
_ROUNDING_SECONDS = 0.001
_FIRST_JUMP_SECONDS = 10.0
# A file's sound often runs a little past its pictures, from the codec's padding alone.
_OVERHANG_SECONDS = 0.5

_MAX_TILES = 256
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_BACKGROUND, _DIVIDER = "black", "white"
# How much further from square a grid may be, in its ratio's logarithm, to spare a sheet of empty cells.
_EMPTY_COST = 1.0


@dataclass(frozen=True, eq=False)
class VideoStep:
    """About a second of a video, with its picture and its sound, as a model of both would take them."""

    start: float
    end: float
    # What is on screen at `start`.
    frame: Image.Image
    # From `start` to `end`: mono float32 at 16 kHz, and at least 0.1 s of it.
    audio: np.ndarray
    # Further frames, evenly spaced between `start` and `end`, if any were asked for.
    sheet: Image.Image | None


def video_steps(
    video: PathLike,
    *,
    audio: PathLike | None = None,
    sheet_frames: int = 0,
    max_frames: int | None = 120,
    until: float | None = None,
    audio_track: int = 0,
    channel: int | None = None,
) -> list[VideoStep]:
    """A step for each second up to `until`, or `max_frames` equal and longer ones if those would be more.

    `audio` is a file to take the sound from, which starts when the video does.
    """
    if isinstance(channel, str):
        raise InputError(
            f"channel cannot be {channel!r}: a step has one sound. Give a number, or leave it out."
        )
    for name, value, least in (
        ("sheet_frames", sheet_frames, 0),
        ("max_frames", max_frames, 1),
        ("until", until, 0.001),
        ("audio_track", audio_track, 0),
        ("channel", channel, 0),
    ):
        require_at_least(name, value, least)
    if sheet_frames > _MAX_TILES:
        raise InputError(f"sheet_frames cannot be {sheet_frames}. Give at most {_MAX_TILES}.")
    path, sound = Path(video).expanduser(), Path(audio or video).expanduser()
    steps = []
    with open_frames(path) as frames:
        delay = round(sound_delay(sound, audio_track) * SAMPLE_RATE)
        channels = None if channel is None else [channel]
        buffer = SampleBuffer(
            read_blocks(sound, lambda why: warn(f"{sound}: {why}"), track=audio_track, channels=channels)
        )
        for start, end in itertools.pairwise(_edges(min(frames.seconds, until or math.inf), max_frames)):
            first, last = (round(time * SAMPLE_RATE) - delay for time in (start, end))
            found = buffer.read(max(first, 0), max(last, 0))
            buffer.forget(max(last, 0))
            samples = np.zeros(max(last - first, _MIN_SAMPLES), dtype=np.float32)
            samples[max(-first, 0) :][: len(found)] = found
            frame, times = frames.at(start), np.linspace(start, end, sheet_frames + 2)[1:-1].tolist()
            sheet = tile_images(map(frames.at, times)) if times else None
            steps.append(VideoStep(start, end, frame, samples, sheet))
    return steps


def _edges(seconds: float, max_frames: int | None) -> list[float]:
    count = max(1, math.ceil(round(seconds, 3)))
    if max_frames is None or count <= max_frames:
        return [*map(float, range(count)), seconds]
    return np.linspace(0, seconds, max_frames + 1).tolist()


# Frames


class FrameReader:
    """Gives the picture that a video shows at each time that is asked for. Times must not go backwards.

    It goes by presentation times, never by a frame rate. `seconds` is the video's length.
    """

    def __init__(self, path: Path, container: InputContainer, stream: av.VideoStream) -> None:
        self._path, self._container, self._stream = path, container, stream
        self._origin, self._time_base = start_time_of(container, stream), float(stream.time_base or 1)
        self._jump = _FIRST_JUMP_SECONDS
        stream.thread_type = "AUTO"
        self.seconds = self._measure()
        self._restart()

    def _measure(self) -> float:
        stream = self._stream
        if stream.duration:
            end = (stream.start_time or 0) + stream.duration
        else:
            # Matroska states no length for a track, and a browser's recording none at all.
            packets = (packet for packet in self._container.demux(stream) if packet.pts is not None)
            end = max(((packet.pts or 0) + (packet.duration or 0) for packet in packets), default=0)
            self._seek(0.0)
        pictures = end * self._time_base - self._origin
        whole = (self._container.duration or 0) / av.time_base
        return whole if whole > max(pictures, end * self._time_base) + _OVERHANG_SECONDS else pictures

    def _seek(self, time: float) -> None:
        self._container.seek(int((time + self._origin) / self._time_base), stream=self._stream)

    def _decoded(self) -> Iterator[tuple[float, av.VideoFrame]]:
        time = 0.0
        # A damaged stretch, or the end of a cut-off file, keeps showing the last good picture.
        with suppress(av.FFmpegError):
            for packet in self._container.demux(self._stream):
                with suppress(av.FFmpegError):
                    for frame in self._stream.decode(packet):
                        time = time if frame.time is None else frame.time - self._origin
                        yield time, frame

    def _restart(self) -> None:
        self._frames = self._decoded()
        self._shown, self._coming = next(self._frames, None), next(self._frames, None)

    def _jump_to(self, time: float, reached: float) -> None:
        self._seek(time)
        self._restart()
        if self._shown is None or self._shown[0] > time:
            # A container with no index can land late, so from now on every frame is decoded.
            self._jump = float("inf")
            self._seek(-1.0 if self._origin >= 1.0 else 0.0)
            self._restart()
        elif self._shown[0] < reached:
            self._jump *= 2  # Key frames are further apart than that.

    def at(self, time: float) -> Image.Image:
        if self._coming is not None and time - self._coming[0] > self._jump:
            self._jump_to(time, self._coming[0])
        while self._coming is not None and self._coming[0] <= time + _ROUNDING_SECONDS:
            self._shown, self._coming = self._coming, next(self._frames, None)
        if self._shown is None:
            raise InputError(f"{self._path} has no picture that can be decoded. Export it again.")
        frame = self._shown[1]
        image = frame.to_image(width=round(frame.width * (self._stream.sample_aspect_ratio or 1)))
        # A phone that is held upright stores its pictures on their side.
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image


@contextmanager
def open_frames(path: Path) -> Iterator[FrameReader]:
    """Refuses a file that has no pictures."""
    with open_container(path) as container:
        if (stream := video_stream(container)) is None:
            raise InputError(f"{path} has no pictures. Give a video.")
        yield FrameReader(path, container, stream)


# Contact sheets


def tile_images(images: Iterable[Any], *, divider: int = 4, max_side: int = 2048) -> Image.Image:
    """A near-square grid, filled row by row. Each image is letterboxed into its cell, never stretched.

    An image is a PIL image, an array of bytes, a `Path`, a file's bytes, or those as base64 or a data URL.
    """
    require_at_least("divider", divider, 0)
    require_at_least("max_side", max_side, 1)
    if isinstance(images, str | bytes | Image.Image):
        raise InputError("Give the images as a list.")
    tiles = []
    for index, item in enumerate(images):
        if index == _MAX_TILES:
            raise InputError(f"A sheet takes at most {_MAX_TILES} images. Make several sheets.")
        try:
            tiles.append(_as_image(item))
        except (OSError, ValueError, TypeError, IndexError, Image.DecompressionBombError) as error:
            raise InputError(
                f"images[{index}] is not an image ({first_line(error)}). "
                "Give a PIL image, a Path, or a PNG or JPEG as bytes or base64."
            ) from None
        tiles[-1].thumbnail((max_side, max_side))
    if not tiles:
        raise InputError("There are no images to tile. Give at least one.")

    width, height = max(tile.width for tile in tiles), max(tile.height for tile in tiles)
    columns = _num_columns(len(tiles), width, height)
    rows = math.ceil(len(tiles) / columns)
    scale = min(
        1, *((max_side - divider * (n - 1)) / (n * side) for n, side in ((columns, width), (rows, height)))
    )
    width, height = max(1, int(width * scale)), max(1, int(height * scale))
    size = (columns * (width + divider) - divider, rows * (height + divider) - divider)
    sheet = Image.new("RGB", size, _DIVIDER)
    for index in range(columns * rows):
        left, top = index % columns * (width + divider), index // columns * (height + divider)
        sheet.paste(_BACKGROUND, (left, top, left + width, top + height))
        if index < len(tiles):
            ratio = min(width / tiles[index].width, height / tiles[index].height)
            tile = tiles[index].resize([max(1, round(side * ratio)) for side in tiles[index].size])
            sheet.paste(tile, (left + (width - tile.width) // 2, top + (height - tile.height) // 2))
    return sheet


def _as_image(item: Any) -> Image.Image:
    if isinstance(item, str):
        item = base64.b64decode("".join(item.rpartition("base64,")[2].split()), validate=True)
    if isinstance(item, bytes | bytearray | memoryview | Path):
        with Image.open(item if isinstance(item, Path) else io.BytesIO(item), formats=_FORMATS) as opened:
            item = ImageOps.exif_transpose(opened)
    image = item if isinstance(item, Image.Image) else Image.fromarray(np.asarray(item))
    if not image.width or not image.height:
        raise ValueError("it is empty")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND), image.convert("RGBA"))
    return image.convert("RGB")


def _num_columns(count: int, width: int, height: int) -> int:
    def cost(columns: int) -> float:
        rows = math.ceil(count / columns)
        return abs(math.log(columns * width / (rows * height))) + _EMPTY_COST * (1 - count / (columns * rows))

    # Only grids with no empty column. A tie goes to the wider one.
    return min(dict.fromkeys(math.ceil(count / rows) for rows in range(1, count + 1)), key=cost)
