"""The pictures of a video row, second by second."""

import math
from pathlib import Path

from lhotse.cut.data import DataCut
from markupsafe import Markup

from nemo_like.audio.containers import open_container, sound_delay, video_stream
from nemo_like.audio.video import open_frames
from nemo_like.data.cuts import Row
from nemo_like.logging import clock
from nemo_like.viewer.markup import join, note, tag
from nemo_like.viewer.media import Media

_VIDEO_SUFFIXES = (
    ".3gp",
    ".avi",
    ".flv",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".ogv",
    ".webm",
    ".wmv",
)
_MAX_FRAMES = 120
_SIZE = (320, 320)


def frames_view(row: Row, media: Media) -> Markup | None:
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
            image.thumbnail(_SIZE)
            picture = tag("img", src=media.picture(image), alt=f"The frame at {second} s")
            figures.append(tag("figure", picture, tag("figcaption.meta", clock(second))))
    return join(note(f"One every {step} seconds.") if step > 1 else None, tag("div.frames", figures))
