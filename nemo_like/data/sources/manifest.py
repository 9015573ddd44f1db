"""JSON manifests, whose rows are NeMo's or Lhotse's cuts. A shard pattern names several."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_like.audio.io import MEDIA_SUFFIXES
from nemo_like.data.cuts import Row
from nemo_like.data.sources import lhotse_cuts
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.json_rows import first_fields, json_rows, looks_like_json
from nemo_like.data.sources.paths import audio_folders, expand, recipe_folders
from nemo_like.data.sources.segments import NUM_ROWS_SAMPLED, expanded, inner_segments, refuse_unread_times
from nemo_like.data.sources.splits import row_split, split_column
from nemo_like.data.sources.texts import notice_once
from nemo_like.errors import InputError
from nemo_like.logging import counted

MANIFEST_SUFFIXES = (".jsonl", ".json", ".ndjson", ".manifest", ".gz")
# While it is told whether the rows are segments.
_NUM_ROWS_HELD = 200


def kept_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    num_skipped = 0
    for row in json_rows(path, encoding):
        if row.fields.get("_skipme"):
            num_skipped += 1
        else:
            yield row
    if num_skipped:
        notice_once(f"{path}: left out {counted(num_skipped, 'row')} marked _skipme.")


class Manifest(Source):
    def prepare(self) -> None:
        self._paths = expand(self.path)
        self.num_shards = len(self._paths)
        self._folders = [path.absolute().parent for path in self._paths]
        self.folders = self._folders[:1]
        self.split_column = split_column(first_fields(self._paths[0]))
        self.choose_parts(are_folders=False)

    @classmethod
    def detects(cls, path: Path) -> bool:
        suffix = path.suffix.lower()
        if path.is_dir():
            return False
        return suffix in MANIFEST_SUFFIXES or (suffix not in MEDIA_SUFFIXES and looks_like_json(path))

    def files(self) -> Iterable[Path]:
        return self._paths

    def searched(self) -> Iterable[Path]:
        # Only a cut's audio has several places to be in.
        if not lhotse_cuts.is_cut(first_fields(self._paths[0])):
            return []
        rows = itertools.islice(json_rows(self._paths[0], self.spec.encoding), NUM_ROWS_SAMPLED)
        return audio_folders(lhotse_cuts.written_paths(rows), recipe_folders(self.folders[0]))

    def part_names(self) -> Iterator[str]:
        for path in self._paths if self.split_column else ():
            rows = kept_rows(path, self.spec.encoding)
            yield from (row_split(row.fields, self.split_column) for row in rows if row.problem is None)

    def _understood(self, row: Row) -> dict[str, Any]:
        with suppress(InputError):  # Reported when the row is located.
            return self.standard(row.fields)
        return {}

    def records(self, shard: int) -> Iterator[Row]:
        path, folder = self._paths[shard], self._folders[shard]
        rows = kept_rows(path, self.spec.encoding)
        start = list(itertools.islice(rows, _NUM_ROWS_HELD))
        is_nemo = any("audio_filepath" in row.fields for row in start)
        refuse_unread_times(path, map(self._understood, start), self.spec.columns, needs_name=is_nemo)
        for row in itertools.chain(start, rows):
            if (
                self.parts
                and row.problem is None
                and not self.reads_part(row_split(row.fields, self.split_column))
            ):
                continue
            if folder != self.folders[0]:
                row = Row(row.where, row.fields, problem=row.problem, payload=folder)
            # The segments in a results file are a model's, and its rows are NeMo's or cuts.
            is_plain = is_nemo or lhotse_cuts.is_cut(row.fields) or self.spec.time_unit
            has_list = not is_plain and any(isinstance(value, list) for value in row.fields.values())
            if has_list and (segments := inner_segments(self._understood(row))):
                yield from expanded(row, segments)
            else:
                yield row

    def locate(self, record: Row) -> Row:
        folders = self.folders if record.payload is None else [record.payload]
        if lhotse_cuts.is_cut(record.fields):
            places = recipe_folders(folders[0])
            return lhotse_cuts.locate(record, record.fields, places, allow_commands=self.spec.allow_commands)
        return self.with_audio(record.where, self.standard(record.fields), folders=folders)

    def make_cut(self, located: Row) -> Row:
        if isinstance(located.payload, dict):
            return lhotse_cuts.make_cut(located)
        return super().make_cut(located)
