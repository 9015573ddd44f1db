"""Draws a row's waveform, spectrogram and video frames, and serves those and its sound from memory."""

import io
import math
import re
import secrets
import threading
from pathlib import Path

import numpy as np
import soundfile
from lhotse.cut.data import DataCut
from markupsafe import Markup
from PIL import Image
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from nemo_like.audio.containers import open_container, sound_delay, video_stream
from nemo_like.audio.video import open_frames
from nemo_like.data.cuts import Row
from nemo_like.logging import clock
from nemo_like.markup import join, note, tag
from nemo_like.viewer.reading import byte_cache

_MAX_BYTES = 256 * 2**20
_TYPES = {"wav": "audio/wav", "jpeg": "image/jpeg", "png": "image/png"}
# Past this, 16 bits halve what the browser must fetch.
_MAX_FLOAT_SAMPLES = 2**24

_WIDTH = 600
_WINDOW_SECONDS = 0.025
_TOP_HERTZ = 8_000
_RANGE_DB = 75
# From silent to loud. They rise in lightness, so the picture reads in grey too.
_COLOURS = np.array([(8, 8, 24), (60, 20, 110), (170, 50, 115), (245, 130, 70), (253, 245, 190)])
_SCALES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)

_VIDEO_SUFFIXES = ".3gp .avi .flv .m4v .mkv .mov .mp4 .mpeg .mpg .ogv .webm .wmv".split()  # noqa: SIM905
_MAX_FRAMES = 120
_FRAME_SIZE = (320, 320)


class MediaCache:
    """Holds the files that the page links to in memory, under random names, and serves them."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._files, self._lock = byte_cache(max_bytes), threading.Lock()

    def _link(self, file: io.BytesIO, suffix: str) -> str:
        name = f"{secrets.token_hex(12)}.{suffix}"
        with self._lock:
            self._files[name] = file.getvalue()
        return f"media/{name}"

    def sound(self, samples: np.ndarray, rate: int) -> str:
        """A link to samples (channels, time) as they are. Gradio's player would raise them to full scale."""
        file = io.BytesIO()
        subtype = "FLOAT" if samples.size <= _MAX_FLOAT_SAMPLES else "PCM_16"
        soundfile.write(file, samples.T, rate, subtype, format="WAV")
        return self._link(file, "wav")

    def picture(self, image: Image.Image, kind: str = "jpeg") -> str:
        file = io.BytesIO()
        image.save(file, kind)
        return self._link(file, kind)

    def serve(self, request: Request) -> Response:
        name = request.path_params["name"]
        with self._lock:
            content = self._files.get(name)
        if content is None:
            return PlainTextResponse("This is no longer held. Select the row again.", 404)
        kind, size = _TYPES[name.rpartition(".")[2]], len(content)
        headers = {"Accept-Ranges": "bytes", "Cache-Control": "no-store"}
        # A browser can seek in a sound only if it may ask for a part.
        if not (asked := re.fullmatch(r"bytes=(\d{1,12})-(\d{0,12})", request.headers.get("range", ""))):
            return Response(content, 200, headers, kind)
        first, last = int(asked[1]), min(int(asked[2] or size), size - 1)
        if first > last:
            return Response(None, 416, {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        return Response(memoryview(content)[first : last + 1], 206, headers, kind)


def draw_waveform(samples: np.ndarray, rate: int) -> Markup:
    """The outline of samples (channels, time), captioned with its scale and peak."""
    starts = np.unique(np.linspace(0, samples.shape[1], _WIDTH, endpoint=False).astype(int))
    highs = np.maximum.reduceat(samples, starts, axis=1).max(axis=0)
    lows = np.minimum.reduceat(samples, starts, axis=1).min(axis=0)
    peak = float(max(highs.max(), -lows.min()))
    scale = next((scale for scale in _SCALES if peak <= scale), peak)
    outline = [*enumerate(highs), *reversed(list(enumerate(lows)))]
    points = " ".join(f"{x},{-100 * level / scale:.0f}" for x, level in outline)
    box = f"0 -100 {max(len(starts) - 1, 1)} 200"
    picture = tag(
        "svg.waveform",
        tag("polygon", points=points),
        viewBox=box,
        preserveAspectRatio="none",
        role="img",
        aria_label="Waveform",
    )
    channels = {1: "mono", 2: "stereo"}[len(samples)]
    caption = f"±{scale:.2g} · peak {_decibels(peak)} dBFS · {rate / 1000:g} kHz {channels}"
    return tag("div.plot", picture, tag("span.corner", caption))


def _decibels(level: float) -> str:
    return f"{20 * math.log10(level):.1f}".replace("-", "−") if level > 0 else "−∞"


def draw_spectrogram(samples: np.ndarray, rate: int, media: MediaCache) -> Markup:
    """The spectrogram of samples (time,), with its axes."""
    image = spectrogram_image(samples, rate)
    seconds = len(samples) / rate
    return join(
        tag(
            "div.plot",
            tag("img.spectrogram", src=media.picture(image, "png"), alt="Spectrogram"),
            tag("span.corner.on-dark", "8 kHz"),
        ),
        tag("div.axis", (tag("span", f"{round(seconds * step / 4, 2):g} s") for step in range(5))),
    )


def spectrogram_image(samples: np.ndarray, rate: int) -> Image.Image:
    """Samples (time,) up to 8 kHz. It takes a fixed number of windows, however long the clip is."""
    size = round(_WINDOW_SECONDS * rate)
    places = np.linspace(0, len(samples) - 1, _WIDTH).astype(int)[:, None] + np.arange(size) - size // 2
    inside = (places >= 0) & (places < len(samples))
    windows = samples[places.clip(0, len(samples) - 1)] * inside * np.hanning(size)
    levels = 20 * np.log10(np.abs(np.fft.rfft(windows)) / size + 1e-10)
    num_bins = round(_TOP_HERTZ * _WINDOW_SECONDS) + 1
    brightness = np.zeros((num_bins, _WIDTH))
    brightness[: levels.shape[1]] = 1 + (levels.T[:num_bins] - max(levels.max(), -80)) / _RANGE_DB
    stops = np.linspace(0, 1, len(_COLOURS))
    pixels = np.stack([np.interp(brightness[::-1], stops, channel) for channel in _COLOURS.T], axis=-1)
    return Image.fromarray(pixels.astype(np.uint8))


def draw_frames(row: Row, media: MediaCache) -> Markup | None:
    """A picture for each second of a video row. None for any other row."""
    path, cut = Path(row.audio_path or ""), row.cut
    if not isinstance(cut, DataCut) or path.suffix.lower() not in _VIDEO_SUFFIXES:
        return None
    with open_container(path) as container:
        if video_stream(container) is None:
            return None
    # A row's offset counts from the first sound, which need not come with the first picture.
    start, step = cut.start + max(sound_delay(path, 0), 0), math.ceil(cut.duration / _MAX_FRAMES)
    figures = []
    with open_frames(path) as frames:
        for second in range(0, max(math.ceil(round(cut.duration, 2)), 1), step):
            image = frames.at(start + second)
            image.thumbnail(_FRAME_SIZE)
            picture = tag("img", src=media.picture(image), alt=f"The frame at {second} s")
            figures.append(tag("figure", picture, tag("figcaption.meta", clock(second))))
    return join(note(f"One every {step} seconds.") if step > 1 else None, tag("div.frames", figures))
