"""Media files, alone or in a folder, with an optional transcript in a .txt file beside each."""

import dataclasses
import os
from pathlib import Path

from nemo_like.audio import media
from nemo_like.data.rows import Row
from nemo_like.data.sources import nemo_manifest
from nemo_like.errors import InputError
from nemo_like.files import read_text


def find_media(folder: Path) -> list[Path]:
    """Sorted, from every subfolder. Hidden names are passed over: macOS leaves `._a.wav` beside `a.wav`."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror}). Check its rights.")

    found, visited = [], set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # Links can lead to a folder twice, or in a circle.
        if (real := Path(parent).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in media.MEDIA_SUFFIXES]
    if not found:
        raise InputError(f"{folder} holds no audio or video files. Give a folder that does, or a manifest.")
    return sorted(found)


def read_row(row: Row, *, with_text: bool) -> Row:
    path = Path(row.fields["audio_filepath"])
    fields = dict(row.fields)
    if with_text:
        beside = (path.with_suffix(suffix) for suffix in (".txt", ".TXT"))
        if (transcript := next((file for file in beside if file.is_file()), None)) is not None:
            fields["text"] = " ".join(read_text(transcript).split())
    return nemo_manifest.read_row(dataclasses.replace(row, fields=fields), Path.cwd(), media.probe)
