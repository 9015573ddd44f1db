"""One entry of a source: its cut, or the reason why it has none."""

from dataclasses import dataclass, field
from typing import Any

from lhotse.cut import Cut


@dataclass(frozen=True)
class Row:
    # The file and row, as messages name them.
    where: str
    # The row as the user wrote it, which a result repeats.
    fields: dict[str, Any] = field(default_factory=dict)
    cut: Cut | None = None
    problem: str | None = None
    # The row as a manifest in any other folder would need it: with absolute paths. Empty if it is in memory.
    portable: dict[str, Any] = field(default_factory=dict)
    # The file that holds its audio, or should.
    audio_path: str | None = None
    # What a source passes from `records` to `resolve` beside the fields, such as the audio's bytes.
    payload: Any = field(default=None, repr=False)
    # The `kind` of the error that `problem` tells of, if it has one.
    problem_kind: str | None = None
