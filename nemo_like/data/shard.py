"""Writes any source as Lhotse Shar, which is `nemo-like shard`."""

import copy
import dataclasses
import io
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from lhotse import AudioSource, MonoCut, Recording
from lhotse.serialization import deserialize_custom_field
from lhotse.shar.writers import JsonlShardWriter, TarWriter

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import WHERE_FIELD, Row, custom_fields, leaves, slots_of
from nemo_like.data.loading import load_audio
from nemo_like.data.screening import require_usable
from nemo_like.data.sources import Data, open_source, parse_source
from nemo_like.data.sources.reading import source_files, with_progress
from nemo_like.errors import InputError, Problem, require_at_least, require_choice
from nemo_like.files import PathLike, is_unicode
from nemo_like.logging import warn
from nemo_like.overwriting import Outputs

_FORMATS = {"flac": ("FLAC", "PCM_16"), "wav": ("WAV", "PCM_16"), "opus": ("OGG", "OPUS")}
# An id becomes a file's name in a tar.
_SAFE_ID = re.compile(r"\w[\w.-]{0,79}")
# Lhotse sets these as it reads Shar.
_DROPPED_FIELDS = (WHERE_FIELD, "shard_origin", "shar_epoch", "shard_id")
# A shard keeps neither a row's stated times nor its file's header, which are what show these.
_HIDDEN_BY_SHARDING = ("cut_off_audio", "cut_off_speech", "past_end")


def shard(
    data: Data,
    out: PathLike,
    *,
    shard_size: int = 1000,
    format: str = "flac",
    language: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Packs `data` into a folder of Lhotse Shar, with the audio as mono at 16 kHz.

    Returns `num_rows`, `num_shards`, `hours`, and the rows that were `skipped` as unusable.
    """
    require_at_least("The shard size", shard_size, 1)
    require_choice("format", format, _FORMATS)
    spec = parse_source(data)
    spec = spec if language is None else dataclasses.replace(spec, language=language)
    source = open_source(spec, with_text=True, for_training=True)
    outputs = Outputs("shard", source_files(source), overwrite=overwrite)
    folder = outputs.claim_folder(out)
    num_rows, num_samples, skipped, names = 0, 0, [], set[str]()
    with outputs.folder(folder) as staging:
        place = str(staging.absolute()).replace("%", "%%")
        with (
            JsonlShardWriter(f"{place}/cuts.%06d.jsonl.gz", shard_size) as cuts,
            TarWriter(f"{place}/recording.%06d.tar", shard_size) as tars,
        ):
            for outcome in with_progress(source, partial(_encoded, format=format), "Sharding"):
                if isinstance(outcome, Problem):
                    warn(f"skipped {outcome}")
                    skipped.append(outcome)
                    continue
                row, audio, length = outcome
                cut = _stored_cut(row, num_rows, length, names)
                tars.write(f"{cut.id}.{format}", io.BytesIO(audio))
                tars.write(
                    f"{cut.id}.json", io.BytesIO(json.dumps(cut.recording.to_dict()).encode()), count=False
                )
                cuts.write(cut)
                num_rows, num_samples = num_rows + 1, num_samples + length
        if not num_rows:
            first = f" The first is {skipped[0]}" if skipped else ""
            raise InputError(f"{spec.label} has no row that can be read, so nothing was written.{first}")
        _require_no_other_shards(outputs, folder, staging)
    return {
        "num_rows": num_rows,
        "num_shards": -(-num_rows // shard_size),
        "hours": num_samples / SAMPLE_RATE / 3600,
        "skipped": [vars(problem) for problem in skipped],
    }


def _encoded(row: Row, format: str) -> tuple[Row, bytes, int] | Problem:
    """The row, its audio as a file's bytes and its number of samples, or why it is skipped."""
    try:
        if row.cut is None:
            raise InputError(row.problem)
        samples = load_audio(row.cut)
        require_usable(row, samples, _HIDDEN_BY_SHARDING)
    except InputError as error:
        return Problem(row.where, str(error))
    file, (container, subtype) = io.BytesIO(), _FORMATS[format]
    with soundfile.SoundFile(file, "w", SAMPLE_RATE, 1, subtype, format=container) as sound:
        for start in range(0, len(samples), 60 * SAMPLE_RATE):
            # Scaled as decoders scale, so that 16-bit audio comes back exactly.
            block = np.rint(samples[start : start + 60 * SAMPLE_RATE] * 32_768)
            sound.write(block.clip(-32_768, 32_767).astype(np.int16))
    return row, file.getvalue(), len(samples)


def _stored_cut(row: Row, number: int, num_samples: int, taken: set[str]) -> MonoCut:
    """The row's cut as a shard has it, with an id that is added to those `taken`."""
    cut: Any = row.cut
    name = str(row.fields.get("id", ""))
    if not _SAFE_ID.fullmatch(name):
        stem = Path(str(row.fields.get("audio_filepath") or "")).stem
        name = f"{stem}-{number}" if _SAFE_ID.fullmatch(stem) else str(number)
    while name in taken:  # FLEURS numbers its sentences, not its clips.
        name = f"{name}-{number}"
    taken.add(name)
    # Rows of one recording keep its id, so that they are still held out together.
    recording_id = next((leaf.recording_id for leaf in leaves(cut) if hasattr(leaf, "recording")), name)
    recording_id = recording_id if is_unicode(recording_id) else name
    seconds, language = num_samples / SAMPLE_RATE, slots_of(cut)["source_lang"]
    recording = Recording(recording_id, [AudioSource("shar", [0], "")], SAMPLE_RATE, num_samples, seconds)
    supervisions = [
        dataclasses.replace(
            supervision,
            id=name if len(cut.supervisions) == 1 else f"{name}-{index}",
            recording_id=recording_id,
            # Resampling can change the length by a sample.
            duration=seconds if supervision.duration == cut.duration else supervision.duration,
            channel=0,
            language=supervision.language or language,
            custom=_plain_fields(supervision.custom or {}) or None,
        )
        for index, supervision in enumerate(cut.supervisions)
    ]
    return MonoCut(
        name, 0.0, seconds, 0, supervisions, None, recording, _plain_fields(custom_fields(cut)) or None
    )


def _plain_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that JSON can hold. Arrays and recordings that a cut refers to are not copied."""
    kept = {}
    for name, value in fields.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        try:
            if name not in _DROPPED_FIELDS and is_unicode(json.dumps(value, ensure_ascii=False)):
                # Lhotse takes any object with a width for an image, and then cannot read the cut.
                deserialize_custom_field({name: copy.deepcopy(value)})
                kept[name] = value
        except (TypeError, KeyError):
            continue
    return kept


def _require_no_other_shards(outputs: Outputs, folder: Path, staging: Path) -> None:
    for path in sorted([*folder.glob("*.[0-9]*.jsonl*"), *folder.glob("recording.*")]):
        if not (staging / path.name).exists() and not outputs.is_own(path):
            raise InputError(
                f"{path} is a shard of another set, and would be read as a part of this one. "
                "Remove that set's shards, or give a new folder."
            )
