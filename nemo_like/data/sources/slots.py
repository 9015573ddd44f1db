"""Sets prompt fields on a row, over the row's own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nemo_like.data.cuts import Row, slots_of, with_fields
from nemo_like.data.sources.lhotse_cuts import is_cut


def _in_portable(portable: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    if not is_cut(portable):
        return portable | fields if portable else portable
    if "tracks" in portable:
        # A mixed cut has no fields of its own, and its first track's win.
        first, *others = portable["tracks"]
        inner = {"type": first.get("type", "MonoCut")} | first["cut"]
        return portable | {"tracks": [first | {"cut": _in_portable(inner, fields)}, *others]}
    return portable | {"custom": (portable.get("custom") or {}) | fields}


def with_slots(row: Row, fields: Mapping[str, Any]) -> Row:
    """The language may be given as `source_lang`, `lang` or `language`. A None sets nothing."""
    spellings = {"lang": "source_lang", "language": "source_lang", "taskname": "task"}
    given = {spellings.get(name, name): value for name, value in fields.items() if value is not None}
    if row.cut is None or not given:
        return row
    if given.keys() & {"source_lang", "target_lang", "task"}:
        # What the new values displace is left blank.
        before, after = slots_of(row.cut), slots_of(row.cut, given)
        given["target_lang"] = after["target_lang"] or ""
        if before["task"] is not None and after["task"] is None:
            given |= {"task": "", "taskname": ""}
    # A saved split must name the language too, or `evaluate` would detect one.
    portable = _in_portable(row.portable, given)
    return dataclasses.replace(row, cut=with_fields(row.cut, **given), portable=portable)
