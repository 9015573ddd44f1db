"""One source as the page sees it: numbered rows, and the edits that lie over them."""

import itertools
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nemo_like.data.cuts import Row
from nemo_like.data.sources import Source
from nemo_like.errors import InputError
from nemo_like.viewer.edits import Edit, Edits
from nemo_like.viewer.entries import Entry, digest_of, light_fields, make_entry
from nemo_like.viewer.findings import Findings
from nemo_like.viewer.store import Store

_MAX_SMALL_RECORD = 4_096
# Records that hold their audio are kept a while, since a stream gives one again only from a shard's start.
_MAX_RECORD_BYTES = 128 * 2**20


class Corpus:
    def __init__(self, source: Source, label: str, edits_path: Path) -> None:
        self.source, self.label = source, label
        self.edits = Edits(edits_path, lambda: ((n, self.digest(record)) for n, record in self.records()))
        self.findings = Findings(self)
        # The number of each shard's first row, as far as they have been read.
        self._shard_starts = {0: 1}
        self._large_records = Store(_MAX_RECORD_BYTES)
        self._is_folder = source.path.is_dir()

    def records(self, first: int = 1) -> Iterator[tuple[int, Row]]:
        known = [shard for shard, start in list(self._shard_starts.items()) if start <= first]
        number = self._shard_starts[max(known)]
        for shard in range(max(known), self.source.num_shards):
            self._shard_starts[shard] = number
            for record in self.source.records(shard):
                if number >= first:
                    yield number, record
                number += 1

    def digest(self, record: Row) -> str:
        fields = light_fields(record.fields)
        # A folder's rows name their files by way of the folder, however that was typed.
        if self._is_folder and isinstance(fields.get("audio_filepath"), str):
            with suppress(ValueError):
                fields["audio_filepath"] = (
                    Path(fields["audio_filepath"]).relative_to(self.source.path).as_posix()
                )
        return digest_of(fields)

    def entry(self, number: int, record: Row) -> Entry:
        packed = pickle.dumps(record)
        if is_large := len(packed) > _MAX_SMALL_RECORD:
            self._large_records.put(number, packed)
        return make_entry(
            number, self.digest(record), self.source.resolve(record), None if is_large else packed
        )

    def record_at(self, number: int) -> Row:
        if (packed := self._large_records.get(number)) is not None:
            return pickle.loads(packed)
        for _, record in itertools.islice(self.records(number), 1):
            return record
        raise InputError(f"{self.label} no longer has a row {number}. Press Reset.")

    def row(self, entry: Entry) -> Row:
        record = self.record_at(entry.number) if entry.record is None else pickle.loads(entry.record)
        if self.digest(record) != entry.digest:
            raise InputError(f"{self.label} has changed since this row was listed. Press Reset.")
        return self.source.resolve(record)

    def edit_of(self, entry: Entry) -> Edit:
        """A blank one if the row is as it was."""
        return self.edits.get(entry.number, entry.digest) or Edit(entry.number, entry.digest, entry.text)

    def text_of(self, entry: Entry) -> str | None:
        edited = self.edit_of(entry).text
        return entry.text if edited is None else edited

    def correct(self, entry: Entry, text: str) -> None:
        lines = [line.strip() for line in text.replace("\r\n", "\n").split("\n")]
        if entry.num_cues > 1 and len(lines) > entry.num_cues and not any(lines[entry.num_cues :]):
            del lines[entry.num_cues :]
        if entry.num_cues > 1 and len(lines) != entry.num_cues:
            raise InputError(
                f"Not saved: this row has {entry.num_cues} timed cues, and the text has {len(lines)} lines. "
                "Keep one line for each cue."
            )
        mended = "\n".join(lines) if entry.num_cues > 1 else " ".join(filter(None, lines))
        is_same = entry.text in (text, mended) or (entry.text is None and not mended)
        self.edits.change(self.edit_of(entry), text=None if is_same else mended)
