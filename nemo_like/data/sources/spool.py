"""Sorts rows by shard on disk, so that one manifest is parsed once however many tars it covers."""

import mmap
import pickle
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

from nemo_like.data.cuts import Row


class Spool:
    def __init__(self, rows: Iterable[tuple[int, Row]]) -> None:
        self._spans: dict[int, array[int]] = defaultdict(lambda: array("q"))
        with tempfile.TemporaryFile() as file:
            position = file.write(b"\0")  # An empty file cannot be mapped.
            for shard, row in rows:
                end = position + file.write(pickle.dumps((row.where, row.fields, row.problem)))
                self._spans[shard].extend((position, end))
                position = end
            file.flush()
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def rows(self, shard: int) -> Iterator[Row]:
        spans = self._spans.get(shard, array("q"))
        for start, end in zip(spans[::2], spans[1::2], strict=True):
            where, fields, problem = pickle.loads(self._bytes[start:end])
            yield Row(where, fields, problem=problem)
