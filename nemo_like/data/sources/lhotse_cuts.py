"""A row of a Lhotse cut manifest, as a cut."""

import copy
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from nemo_like.audio.media import AudioInfo
from nemo_like.data.cuts import audio_sources, text_of
from nemo_like.data.loading import refuse_unless_stored, require_audio
from nemo_like.data.rows import Row
from nemo_like.data.sources.nemo_manifest import find_file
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


def read_row(row: Row, folder: Path, probe: Callable[[Path], AudioInfo]) -> Row:
    # A results file is a cut manifest with more fields, which Lhotse would refuse.
    raw = copy.deepcopy({key: value for key, value in row.fields.items() if key in _CUT_KEYS})
    sources = list(_audio_sources(raw))
    for source in sources:
        refuse_unless_stored(source["type"])
        # Lhotse writes paths as seen from where its recipe ran, which is usually above the manifest.
        source["source"] = str(find_file(str(source["source"]), [folder, Path.cwd(), *folder.parents]))
    cut, text = _deserialize(raw)
    require_audio(cut)
    for stored in audio_sources(cut):
        probe(Path(stored.source))
    fields = row.fields if text is None else row.fields | {"text": text}
    return Row(row.where, fields, cut, portable=raw)
