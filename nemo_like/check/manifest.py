"""Writes rows of any source as a JSON Lines manifest that can be read from any folder."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import WHERE_FIELD, Row
from nemo_like.files import staged_file, to_json
from nemo_like.overwriting import Outputs

_SUFFIXES = {b"RIFF": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"ID3": ".mp3", b"\xff": ".mp3"}


@contextmanager
def rows_file(outputs: Outputs, path: Path) -> Iterator[Callable[[Row], None]]:
    """Yields a function to call with each row. Audio that has no file is saved in a folder beside `path`."""
    folder = path.absolute().with_name(f"{path.stem}_audio")
    with outputs.file(path) as staging, staging.open("w", encoding="utf-8", newline="\n") as file:
        yield lambda row: print(to_json(_as_manifest_row(row, folder)), file=file)


def _as_manifest_row(row: Row, folder: Path) -> dict[str, Any]:
    """A NeMo manifest's row where the row can be one, and otherwise a Lhotse cut."""
    if row.portable:
        return row.portable
    assert row.cut is not None
    cut = _with_audio_in_files(row.cut.to_dict(), folder)
    if "audio_filepath" not in cut.get("custom", {}) or "type" in row.fields or len(cut["supervisions"]) != 1:
        return cut
    times = {"offset": cut["start"], "duration": cut["duration"]}
    text = {"text": cut["supervisions"][0].get("text")}
    return cut["custom"] | times | text | {"audio_filepath": cut["recording"]["sources"][0]["source"]}


def _with_audio_in_files(value: Any, folder: Path) -> Any:
    """A cut as JSON, with the audio that it holds in memory saved in `folder`."""
    if isinstance(value, dict) and {"type", "source", "channels"} <= value.keys():
        source = value["source"]
        path = _save_audio(source, folder) if isinstance(source, bytes) else str(Path(source).absolute())
        return value | {"type": "file", "source": path}
    if isinstance(value, dict):
        return {
            name: _with_audio_in_files(item, folder) for name, item in value.items() if name != WHERE_FIELD
        }
    if isinstance(value, list | tuple):
        return [_with_audio_in_files(item, folder) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _save_audio(audio: bytes, folder: Path) -> str:
    suffix = next((suffix for magic, suffix in _SUFFIXES.items() if audio.startswith(magic)), ".audio")
    path = folder / (hashlib.sha256(audio).hexdigest()[:24] + suffix)
    if not path.exists():
        with staged_file(path) as staging:
            staging.write_bytes(audio)
    return str(path)
