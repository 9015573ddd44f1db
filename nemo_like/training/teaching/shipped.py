"""The general speech that comes with the package. scripts/replay has its sentences, and speaks them."""

from pathlib import Path

from lhotse import CutSet

from nemo_like.data.cuts import WHERE_FIELD, Row, slots_of, with_fields
from nemo_like.data.sources import read_rows
from nemo_like.data.sources.slots import with_slots
from nemo_like.errors import InputError
from nemo_like.logging import quietly
from nemo_like.model import Model

FOLDER = Path(__file__).parents[2] / "replay"


def _rows(manifest: str, model: Model, *, with_text: bool) -> list[Row]:
    """Those in the languages that the model was trained on."""
    known = set(model.prompt.languages) - set(model.new_languages)
    with quietly():
        rows = read_rows(FOLDER / manifest, with_text=with_text)
    for row in rows:
        if row.cut is None:
            raise InputError(f"{row.where}: {row.problem} It is a part of nemo_like, so install that again.")
    if model.prompt.default_task is not None:  # Their text is what is spoken.
        rows = [with_slots(row, {"task": "transcribe"}) for row in rows]
    return [row for row in rows if slots_of(row.cut)["source_lang"] in known]


def replay_cuts(model: Model) -> CutSet:
    rows = _rows("train.jsonl", model, with_text=False)
    return CutSet([with_fields(row.cut, **{WHERE_FIELD: row.where}) for row in rows])


def scored_rows(model: Model) -> list[Row]:
    """They have text, and are never trained on."""
    return _rows("scored.jsonl", model, with_text=True)
