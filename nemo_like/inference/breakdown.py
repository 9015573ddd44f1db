"""Divides rows into the groups of `evaluate --by`: by speaker, language, source, duration or any field."""

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nemo_like.data.cuts import Row, composed, custom_fields, slots_of
from nemo_like.data.sources.columns import could_be
from nemo_like.data.sources.paths import natural_order
from nemo_like.errors import InputError, suggest
from nemo_like.files import to_json
from nemo_like.inference.bulk import RowResult
from nemo_like.inference.inputs import speaker_of
from nemo_like.inference.results_file import RESULT_FIELDS, described_cut, own_fields, stated_duration
from nemo_like.text.languages import language_code

_NO_VALUE = "(none)"
# The same for every data set, so that two tables can be compared. In seconds.
_DURATION_EDGES = (1, 2, 3, 5, 10, 20, 30, 60, 300)
# A measurement with more values than this is cut into ranges with about as many rows each.
_MAX_VALUES, _NUM_RANGES = 20, 5


def with_sources(listed: Sequence[tuple[str, list[Row]]], asked: str | None) -> list[Row]:
    """All the sources' rows. Where it matters, each gets its source's name as a field, unless it has one."""
    if len(listed) == 1 and str(asked).casefold() != "source":
        return listed[0][1]
    return [replace(row, fields={"source": name} | row.fields) for name, rows in listed for row in rows]


def find_column(rows: Sequence[Row], asked: str) -> str:
    """The name that the rows have for the column. Raises InputError if none has a value in it."""
    known = dict.fromkeys(name for row in rows for name in _values(row))
    folded = {name.casefold(): name for name in known}
    # A table's client_id or locale has been renamed by now.
    roles = (role for role in ("speaker", "language", "duration") if could_be(role, [asked], {}))
    column = asked if asked in known else folded.get(asked.casefold()) or next(roles, None)
    if column == "language" or column in known:
        return str(column)
    raise InputError(
        f"--by {asked}: no row has a value in that column.{suggest(asked, known)} "
        f"Choose from: {', '.join(list(known | {'language': None, 'source': None})[:30])}."
    )


def group_rows(results: Mapping[int, RowResult], column: str) -> dict[str, list[int]]:
    """The keys of the results that have each value, in the values' order. Each is in one group."""
    values = {index: _values(result.row).get(column) for index, result in results.items()}
    if column == "language":  # Where the data does not say, it is what the model took it for.
        spoken = {i: value or getattr(results[i].outcome, "language", "") for i, value in values.items()}
        values = {i: language_code(value) or value or None for i, value in spoken.items()}
    given = {index: value for index, value in values.items() if value is not None}
    numbers = {index: _number(value) for index, value in given.items()}
    is_numeric = column != "speaker" and all(map(math.isfinite, numbers.values()))
    edges = _edges(column, list(numbers.values())) if is_numeric else ()
    groups: dict[str, list[int]] = defaultdict(list)
    names = {index: value if isinstance(value, str) else to_json(value) for index, value in given.items()}
    for index in sorted(given, key=lambda i: numbers[i] if is_numeric else natural_order(Path(names[i]))):
        name = _range_name(numbers[index], edges, " s" * (column == "duration")) if edges else names[index]
        groups[name].append(index)
    for index in values.keys() - given.keys():
        groups[_NO_VALUE].append(index)
    return groups


def _values(row: Row) -> dict[str, Any]:
    """The row's values that are not blank, by their columns."""
    cut, fields = described_cut(row), own_fields(row)
    if row.cut is None:  # A saved result can also be grouped by what came of it, such as `truncated`.
        fields = {name: row.fields.get(name) for name in RESULT_FIELDS} | fields
    for supervision in cut.supervisions[:1]:  # A caller's own cuts have no fields.
        fields = {"gender": supervision.gender, **(supervision.custom or {}), **custom_fields(cut), **fields}
    fields |= {"speaker": speaker_of(cut), "language": slots_of(cut)["source_lang"]}
    fields["duration"] = stated_duration(row) or None
    values = {name: composed(v).strip() if isinstance(v, str) else v for name, v in fields.items()}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, str | int | float | list) and value != "" and not name.startswith("nemo_like_")
    }


def _number(value: object) -> float:
    """NaN for what is no number. A table's cells are all text."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _edges(column: str, numbers: Sequence[float]) -> Sequence[float]:
    """Where its ranges meet, if it has any. Whole numbers may be ids, so each stays a group."""
    if column == "duration":
        return _DURATION_EDGES
    if len(set(numbers)) <= _MAX_VALUES or all(number.is_integer() for number in numbers):
        return ()
    decimals = 1 - math.floor(math.log10(max(numbers) - min(numbers)))
    quantiles = np.quantile(numbers, np.arange(1, _NUM_RANGES) / _NUM_RANGES)
    return sorted({round(float(edge), max(decimals, 1)) for edge in quantiles})


def _range_name(number: float, edges: Sequence[float], unit: str) -> str:
    place = bisect.bisect(edges, number)
    if place in (0, len(edges)):
        return f"{edges[-1]:.12g}{unit} or more" if place else f"under {edges[0]:.12g}{unit}"
    return f"{edges[place - 1]:.12g} to {edges[place]:.12g}{unit}"
