"""metrics.csv. Lightning's logger deletes the file that it finds, and writes a step after its checkpoint."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nemo_like.files import write_lines, writing


def _line(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(cells)
    return text.getvalue()


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def _read(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        # A kill can leave the last line short.
        lines = self.path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1]
        rows = (row for row in csv.DictReader(lines) if (row.get("step") or "").isdigit())
        return [{name: value for name, value in row.items() if name and value} for row in rows]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        lines = (_line(row.get(name) for name in self._columns) for row in rows)
        write_lines(self.path, [_line(self._columns), *lines])

    def rewind(self, step: int, last_validated: int) -> None:
        """Drops what a run logged after its checkpoint, since it will be logged again."""
        limits = {False: step, True: last_validated}
        self._rewrite([row for row in self._read() if int(row["step"]) <= limits["val_wer" in row]])

    def append(self, row: Mapping[str, Any]) -> None:
        if not row.keys() <= set(self._columns):
            self._rewrite([*self._read(), dict(row)])
            return
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(_line(row.get(name) for name in self._columns) + "\n")

    def sync(self) -> None:
        """Before a checkpoint, which must not outlive the rows that lead up to it."""
        with writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())
