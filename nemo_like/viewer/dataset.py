"""A source as the page sees it: numbered rows that are read on demand, with the edits laid over them."""

import dataclasses
import pickle
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nemo_like.data.cuts import Row
from nemo_like.data.sources import Data, Source, SourceSpec, open_source, parse_source
from nemo_like.data.sources.reading import all_records
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.model import Model
from nemo_like.viewer.edits import Anchor, Edit, EditStore, default_edits_path
from nemo_like.viewer.outline import Outline
from nemo_like.viewer.reading import RowEntry, SourceReading, audio_hash
from nemo_like.viewer.scan import FindingsScan

_KEY = re.compile(r"[0-9]+:([1-9][0-9]{0,11}):([0-9a-f]{1,12}):([0-9a-f]+)")


class EditableDataset:
    """One source that the viewer shows, with its rows by number, its edits and its findings."""

    def __init__(
        self, source: Source, label: str, edits_path: Path, *, index: int = 0, model: Model | None = None
    ) -> None:
        """`index` is its place among the viewer's data sets. With `model`, the findings include its own."""
        self.label, self._index, self._model = label, index, model
        # Rises each time that the source is read again. What was listed or counted before is then stale.
        self.generation = 0
        self._reading = SourceReading(source, label)
        # That of the source before its last change, by which a row that is still on a page is followed.
        self._earlier: Outline | None = None
        self.edits = EditStore(edits_path, Outline(self._reading))
        self.findings = FindingsScan(source, self._reading.records, model)
        self._lock = threading.RLock()

    @property
    def source(self) -> Source:
        return self._reading.source

    @property
    def is_timed(self) -> bool:
        """Whether training would put time tokens in its text."""
        return self.source.spec.pipeline == "timestamped"

    # Changes from outside

    def refresh(self, *, is_thorough: bool = False) -> None:
        """Takes in another viewer's edits, and a changed source. One of many files takes `is_thorough`."""
        if (is_thorough or self._reading.is_watched) and self._reading.has_changed():
            self.reread()
        self.edits.refresh()

    def reread(self) -> None:
        """Forgets the findings even if the rows are the same, since their audio may have been mended."""
        with self._lock:
            if self._reading.has_changed():
                source = open_source(self.source.spec, with_text=True)
                self._earlier, self._reading = self.edits.outline, SourceReading(source, self.label)
                self.edits.move_to(Outline(self._reading))
            self.findings = FindingsScan(self.source, self._reading.records, self._model)
            self.generation += 1
        self.edits.refresh()

    def require_unchanged(self, stamp: str) -> None:
        """For the end of a pass that began in that version of the source."""
        if self._reading.stamp != stamp or self._reading.has_changed():
            raise self._reading.changed_error()

    # Rows

    def records(self, first: int = 1) -> Iterator[tuple[int, Row]]:
        """The rows from number `first` on, with their numbers. Their audio has not been looked at."""
        return self._reading.records(first)

    def record_at(self, number: int) -> Row:
        return self._reading.record_at(number)

    def entry(self, number: int, record: Row) -> RowEntry:
        return self._reading.entry(number, record)

    def row(self, entry: RowEntry) -> Row:
        """The whole row, with its cut."""
        # A row that is opened may be edited next, even after the source has changed.
        self.edits.outline.read_briefly()
        entry = entry if entry.record is not None else self._present(entry)
        record = self.record_at(entry.number) if entry.record is None else pickle.loads(entry.record)
        if self._reading.hashes(record).content != entry.hashes.content:
            raise self._reading.changed_error()
        return self.source.resolve(record)

    def key(self, entry: RowEntry) -> str:
        """What a row is called in the page. It outlasts sorting, restarts and changes to the source."""
        return self._key(entry.number, entry.hashes.content, entry.stamp)

    def key_of_edit(self, edit: Edit) -> str:
        """That of an edit's row."""
        return self._key(edit.row, edit.anchor.content if edit.anchor else 0, self._reading.stamp)

    def _key(self, number: int, content: int, stamp: str) -> str:
        return f"{self._index}:{number}:{content:x}:{stamp}"

    def find(self, key: str) -> RowEntry:
        """The row that was given that key, wherever it is now."""
        return self._followed(_blank_of_key(key))

    def _followed(self, blank: Edit) -> RowEntry:
        assert blank.anchor is not None
        if blank.anchor.stamp != self._reading.stamp:
            if self._earlier is not None:
                blank = self._earlier.anchored(blank)
            [found] = self.edits.outline.follow([blank])
            if found is None:
                raise InputError(
                    f"{self.label} has changed, and its row {blank.row:,} is gone or cannot be told from "
                    "another. Select a row again."
                )
            blank = found
        entry = self.entry(blank.row, self.record_at(blank.row))
        if blank.anchor is not None and blank.anchor.content not in (0, entry.hashes.content):
            raise self._reading.changed_error()
        return entry

    def _present(self, entry: RowEntry, *, is_excluded: bool = False) -> RowEntry:
        if entry.stamp == self._reading.stamp:
            return entry
        return self._followed(dataclasses.replace(_blank_of(entry), excluded=is_excluded))

    # Every edit goes through the methods below.

    def edit_at(self, number: int, record: Row) -> Edit | None:
        return self.edits.get(number, lambda: self._reading.hashes(record))

    def edit_of(self, entry: RowEntry) -> Edit:
        """A blank one if the row is as it was."""
        blank = Edit(entry.number, entry.digest, entry.text)
        try:
            present = self._present(entry)
        except InputError:
            return blank
        return self.edits.get(present.number, lambda: present.hashes) or blank

    def text_of(self, entry: RowEntry) -> str | None:
        """Its corrected text, or else the source's."""
        edited = self.edit_of(entry).text
        return entry.text if edited is None else edited

    def correct(self, entry: RowEntry, text: str, *, seen: str | None = None) -> None:
        """Saves what was typed. The source's own text takes the correction away.

        `seen` is the text that the typing began from. If the row has another by now, it raises EditConflict.
        """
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
        self._change(entry, seen, text=None if is_same else mended)

    def exclude(self, entry: RowEntry, excluded: bool = True) -> None:
        self._change(entry, None, excluded=excluded)

    def _change(self, entry: RowEntry, seen: str | None, **changes: str | bool | None) -> None:
        with self._lock:
            self.refresh()
            entry = self._present(entry, is_excluded=bool(changes.get("excluded")))
            self.edits.change(_blank_of(entry), entry.hashes, seen, **changes)

    def keep_unplaced(self, key: str, text: str, original: str) -> None:
        """Keeps what was typed for a row that `find` no longer finds, among the edits that have no row."""
        self.edits.add_lapsed(dataclasses.replace(_blank_of_key(key), original=original, text=text))

    def place(self, lapsed: Edit, entry: RowEntry) -> None:
        """Gives an edit that has no row to the one that the user chose."""
        if lapsed.text is not None:
            if self.edit_of(entry).text not in (None, lapsed.text):
                raise InputError(f"Row {entry.number:,} has a correction of its own. Undo that first.")
            self.correct(entry, lapsed.text, seen=entry.text or "")
        if lapsed.excluded:
            self.exclude(entry)
        self.edits.forget([lapsed])


def _blank_of(entry: RowEntry) -> Edit:
    anchor = Anchor(entry.stamp, entry.hashes.content, entry.hashes.clip, audio_hash(entry.audio_path))
    return Edit(entry.number, entry.digest, entry.text, anchor=anchor)


def _blank_of_key(key: str) -> Edit:
    if (parts := _KEY.fullmatch(key)) is None:
        raise InputError("Select a row first.")
    return Edit(int(parts[1]), "", None, anchor=Anchor(parts[3], int(parts[2], 16)))


# Opening sources


def open_sources(data: Sequence[Data], language: str | None) -> dict[str, Source]:
    """One for each source and split, by the label that the page gives it."""
    specs = []
    for spec in map(parse_source, data):
        splits = [name.strip() for name in spec.split.split(",")] if spec.split else [None]
        specs += [
            dataclasses.replace(spec, split=split, language=language or spec.language, is_unsifted=True)
            for split in splits
        ]
    if not specs:
        raise InputError("There is nothing to view. Give a manifest, a folder or another source.")
    sources = [open_source(spec, with_text=True) for spec in specs]
    labels = _labels([_spec_with_split(source) for source in sources])
    for source in sources:
        # A source that cannot be read at all is refused now. A Hub stream would take a while to answer.
        if "://" not in str(source.spec.path):
            next(all_records(source), None)
    return dict(zip(labels, sources, strict=True))


def make_datasets(
    sources: Mapping[str, Source], edits: PathLike | None = None, model: Model | None = None
) -> list[EditableDataset]:
    """`edits` is the file for a single source's edits."""
    if edits is not None and len(sources) > 1:
        raise InputError("--edits names the file of one source. Give one source and split, or leave it out.")
    named = None if edits is None else Path(edits).expanduser().absolute()
    return [
        EditableDataset(
            source, label, named or default_edits_path(_spec_with_split(source)), index=index, model=model
        )
        for index, (label, source) in enumerate(sources.items())
    ]


def _spec_with_split(source: Source) -> SourceSpec:
    """A split has the same name and edits whether it was asked for or is the default."""
    return dataclasses.replace(source.spec, split=source.split)


def _labels(specs: Sequence[SourceSpec]) -> list[str]:
    """Short names, or whole paths where two would be the same."""

    def label(spec: SourceSpec, name: object) -> str:
        return " · ".join(filter(None, [str(name), spec.subset, spec.split]))

    short = [label(spec, spec.label) for spec in specs]
    shared = {name for name, count in Counter(short).items() if count > 1}
    labels = [
        label(spec, spec.path) if name in shared else name for spec, name in zip(specs, short, strict=True)
    ]
    if twice := [name for name, count in Counter(labels).items() if count > 1]:
        raise InputError(f"{twice[0]} is given twice. Give each source once.")
    return labels
