"""A table of figures, which the terminal and a run's report.html both draw."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    """Finished cells, with the sentences that go under them. The title is shown only in report.html.

    A heading that starts with > has a column of figures. Every row has a cell for each heading.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        return aligned([self])


def aligned(tables: Sequence[Table]) -> Iterator[str]:
    """The tables as the terminal's lines. Neighbours with one header become one table."""
    for index, (header, group) in enumerate(itertools.groupby(tables, lambda table: table.header)):
        alike = list(group)
        rows = [[heading.lstrip(">") for heading in header], *(row for table in alike for row in table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield from [""] * bool(index)
        for row in rows if len(rows) > 1 else []:
            cells = zip(header, row, widths, strict=True)
            yield "  ".join(c.rjust(w) if h.startswith(">") else c.ljust(w) for h, c, w in cells).rstrip()
        yield from (note for table in alike for note in table.notes)
