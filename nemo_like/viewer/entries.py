"""What the page keeps of a row: enough to list, filter and score it, and none of its audio."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_like.data import codec_rows
from nemo_like.data.cuts import Row, in_time_order, slots_of, text_of
from nemo_like.errors import InputError
from nemo_like.text.words import with_leading_space

_NUM_CODES_SHOWN = 6


@dataclass(frozen=True)
class Entry:
    # In the whole source, from 1.
    number: int
    digest: str
    where: str
    fields: dict[str, Any]
    # As it is edited: with a line for each cue, if the row has several.
    text: str | None
    num_cues: int
    duration: float | None
    slots: dict[str, Any]
    audio_path: str | None
    # The shape and first codes of its `audio_tokens`.
    codes: str | None
    problem: str | None
    # The pickled record, if it is small.
    record: bytes | None = field(repr=False)

    @property
    def language(self) -> str | None:
        return None if self.slots.get("source_lang") is None else str(self.slots["source_lang"])

    def joined(self, text: str) -> str:
        """Its text, or a correction of that, as the one transcript that is scored."""
        return "".join(map(with_leading_space, text.split("\n"))).strip() if self.num_cues > 1 else text


def light_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        str(name): value
        for name, value in fields.items()
        if not isinstance(value, bytes) and str(name).strip().lower() != codec_rows.TOKENS_FIELD
    }


def digest_of(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _codes(fields: Mapping[str, Any]) -> str | None:
    try:
        matrix = codec_rows.token_matrix(fields) if codec_rows.has_tokens(fields) else None
    except InputError:
        return None  # The row's problem says why.
    if matrix is None:
        return None
    first = " ".join(f"{code:.0f}" for code in matrix[0, :_NUM_CODES_SHOWN])
    return f"{matrix.shape[0]} × {matrix.shape[1]} codes: {first}{' …' * (matrix.size > _NUM_CODES_SHOWN)}"


def stored_cues(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The supervisions of a Lhotse cut that could not be read, in the order that they were written."""
    cues = fields.get("supervisions")
    return [cue for cue in cues if isinstance(cue, dict)] if isinstance(cues, list) else []


def make_entry(number: int, digest: str, row: Row, record: bytes | None) -> Entry:
    fields = light_fields(row.fields)
    if row.cut is None:
        cues = [" ".join(str(cue.get("text") or "").split()) for cue in stored_cues(fields)]
        text = "\n".join(cues) if cues else fields["text"] if isinstance(fields.get("text"), str) else None
        language = next(filter(None, map(fields.get, ("source_lang", "lang", "language"))), None)
        duration, slots = None, {"source_lang": language}
    else:
        cues = [" ".join((cue.text or "").split()) for cue in in_time_order(row.cut)]
        text = "\n".join(cues) if len(cues) > 1 else text_of(row.cut)
        duration = row.cut.duration
        slots = {k: v for k, v in slots_of(row.cut).items() if isinstance(v, str | int | float | None)}
    codes = _codes(row.fields)
    return Entry(
        number,
        digest,
        row.where,
        fields,
        text,
        len(cues),
        duration,
        slots,
        row.audio_path,
        codes,
        row.problem,
        record,
    )
