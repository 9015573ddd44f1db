"""A row of a Lhotse cut manifest, as a cut."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from nemo_like.data.cuts import Row, audio_sources, file_of, text_of
from nemo_like.data.loading import refuse_unless_stored, require_audio
from nemo_like.data.sources.commands import command_audio, decoded_file
from nemo_like.data.sources.paths import find_file
from nemo_like.data.sources.probing import probe
from nemo_like.errors import InputError, first_line

_CUT_KEYS = frozenset(
    {"id", "type", "start", "duration", "channel", "supervisions", "features", "recording", "custom"}
    | {"tracks", "transforms"}
    | {"sampling_rate", "feat_value", "num_frames", "num_features", "frame_shift", "num_samples", "video"}
)


def is_cut(fields: dict[str, Any]) -> bool:
    return fields.get("type") in ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")


def _audio_sources(value: Any) -> Iterator[dict[str, Any]]:
    """At any depth: tracks, custom fields and reverberation settings can all hold recordings."""
    if isinstance(value, dict) and "source" in value and "type" in value and "channels" in value:
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _audio_sources(child)


def written_paths(rows: Iterable[Row]) -> Iterator[object]:
    return (source["source"] for row in rows for source in _audio_sources(row.fields))


def _deserialize(raw: dict[str, Any]) -> tuple[Cut, str | None]:
    try:
        cut = deserialize_cut(copy.deepcopy(raw))
        for supervision in cut.supervisions:
            float(supervision.end)
        if not 0 < cut.duration < math.inf:
            raise ValueError(f"its duration is {cut.duration}")
        return cut, text_of(cut)
    except Exception as error:  # Lhotse does not validate, so a bad field can raise anything.
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"it is not a valid Lhotse cut ({cause}). Write it again with Lhotse.") from None


def locate(record: Row, cut: dict[str, Any], folders: Sequence[Path], *, allow_commands: bool = False) -> Row:
    """The payload is the cut, with absolute paths."""
    # A results file is a cut manifest with more fields, which Lhotse would refuse.
    raw = copy.deepcopy({key: value for key, value in cut.items() if key in _CUT_KEYS})
    paths = []
    for source in _audio_sources(raw):
        if source["type"] == "command":
            command = str(source["source"])
            decoded = decoded_file(command, folders)
            is_plain = decoded is not None and decoded.channel is None
            audio = (
                decoded.path if decoded and is_plain else command_audio(command, is_allowed=allow_commands)
            )
            source |= {"type": "file" if isinstance(audio, str) else "memory", "source": audio}
        refuse_unless_stored(source["type"])
        if source["type"] == "shar":
            raise InputError(
                "its audio is in a Shar archive, which is not beside it. Restore its recording tar.",
                kind="missing_audio",
            )
        if source["type"] == "file":
            source["source"] = find_file(str(source["source"]), folders)
            paths.append(file_of(source["source"]))
    return Row(record.where, record.fields, audio_path=next(iter(paths), None), payload=raw)


def make_cut(located: Row) -> Row:
    cut, text = _deserialize(located.payload)
    require_audio(cut)
    sources = audio_sources(cut)
    for stored in sources:
        if stored.type == "file":
            probe(stored.source, has_duration=True)
        elif not isinstance(stored.source, bytes):
            raise InputError(
                f"its audio source of type {stored.type} holds no audio. Point it at a file.",
                kind="missing_audio",
            )
    fields = located.fields if text is None else located.fields | {"text": text}
    portable = located.payload if all(stored.type == "file" for stored in sources) else {}
    return Row(located.where, fields, cut, None, portable, located.audio_path)
