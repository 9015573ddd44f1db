"""Folders of audio: with text beside each file, or with one table of metadata that lists them."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from lhotse import SupervisionSegment

from nemo_like.data.cuts import Row, composed, file_of, text_of
from nemo_like.data.sources.base import SNIFFED, Source, folder_split, is_split_name
from nemo_like.data.sources.columns import could_be
from nemo_like.data.sources.kaldi import keyed_lines
from nemo_like.data.sources.manifest import first_fields, unskipped_rows
from nemo_like.data.sources.paths import exists, file_named, is_media, member_folders, walk
from nemo_like.data.sources.segments import CLEARLY_LONGER_SECONDS, PAST_END
from nemo_like.data.sources.table import Table, TableFile, cells_of, find_layout
from nemo_like.errors import InputError
from nemo_like.files import read_text
from nemo_like.logging import notice_once
from nemo_like.text.subtitles import Cue, parse_cues, parse_labels

_SUBTITLES = (".srt", ".vtt")
_LIST_SUFFIX = ".trans.txt"
# Beside a longer recording, subtitles are of more use to training than plain text is.
_LONG_SECONDS = 30
# The last caption of a video stays up for a few seconds, even if the video ends first.
_LINGERING_SECONDS = 4
_LANGUAGE_TAG = re.compile(r"\.[a-z]{2,3}(-\w+)?", re.IGNORECASE)
# Zoom saves a.transcript.vtt beside a.m4a, and names the video a_1920x1080.mp4.
_TRANSCRIPT_TAG = ".transcript"
_VIDEO_SIZE = re.compile(r"(_(avo|as|gallery|gvo))?_\d{3,4}x\d{3,4}$")
_LISTING_SUFFIXES = (".jsonl", ".json", ".gz", ".csv", ".tsv", ".xlsx", ".parquet")
_UNREAD_SUFFIXES = (".xls", ".ods", ".zip", ".arrow")
_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.xlsx")


class MediaFiles(Source):
    """Media files, alone or in a folder, with text beside them: .txt, subtitles or LibriSpeech's lists.

    It is the last kind to be tried, and takes any path.
    """

    @classmethod
    def detects(cls, path: Path) -> bool:
        return True

    def prepare(self) -> None:
        if (suffix := self.path.suffix.lower()) in _UNREAD_SUFFIXES and not self.path.is_dir():
            remedy = {".zip": "Unpack it", ".arrow": "Save it as Parquet"}.get(suffix)
            raise InputError(
                f"{self.path}: {suffix} files are not read. {remedy or 'Save it as CSV or JSON Lines'}."
            )
        self.folders = [Path.cwd()]
        self.choose_among_rows(are_folders=True)

    def _split_of(self, path: Path) -> str:
        return folder_split(path.relative_to(self.path))

    def row_splits(self) -> Iterable[str]:
        return map(self._split_of, filter(is_media, walk(self.path))) if self.path.is_dir() else []

    def _paths(self) -> list[Path]:
        if self.path.is_dir():
            found = _find_media(self.path)
            return [path for path in found if self.keeps(self._split_of(path))] if self.kept_splits else found
        if self.path.suffix.lower() in (".txt", *_SUBTITLES) and exists(self.path):
            beside = _TextFiles(self.path.parent)
            media = sorted(filter(is_media, self.path.parent.iterdir()))
            if owners := [path for path in media if self.path in beside.of(path)]:
                return owners[:1]
            if self.with_text:
                raise InputError(
                    f"{self.path} has no audio of the same name beside it. Put it there, or pass "
                    "--kind table if it lists clips."
                )
        if self.with_text and not exists(self.path):
            raise InputError(f"{self.path} does not exist. Give a manifest, a table or a folder of audio.")
        return [self.path]

    def files(self) -> Iterator[Path]:
        paths = self._paths()
        yield from paths
        yield from (text for record in self.records_of(paths) for text in record.payload or ())
        yield from (
            path for folder in sorted({path.parent for path in paths}) for path in _TextFiles(folder).lists
        )

    def records(self, shard: int) -> Iterator[Row]:
        has_text = not self.with_text
        for record in self.records_of(self._paths()):
            has_text = has_text or bool(record.payload) or "text" in record.fields
            yield record
        if not has_text and self.path.is_dir() and (listed := _first_manifest(walk(self.path))):
            notice_once(
                f"{self.path} has no text beside its audio. If {listed} has the text, give that file."
            )

    def _read(self, path: Path) -> str:
        return read_text(path, self.spec.encoding)

    def records_of(self, paths: Iterable[Path]) -> Iterator[Row]:
        """The payload is the text files beside the media."""

        @lru_cache(maxsize=32)
        def texts_in(folder: Path) -> tuple[_TextFiles, dict[str, str]]:
            beside = _TextFiles(folder)
            lines = (line for path in beside.lists for line in keyed_lines(path, self.spec.encoding))
            return beside, {key: text for _, key, text in lines}

        for path in paths:
            fields, texts = {"audio_filepath": str(path)}, []
            if self.with_text:
                beside, listed = texts_in(path.parent)
                texts = [self.path] if self.path in beside.of(path) else beside.of(path)
                if not texts and path.stem in listed:
                    fields |= {"text": listed[path.stem], "speaker": path.stem.split("-")[0]}
            yield Row(str(path), fields, payload=texts)

    def make_row(self, record: Row) -> Row:
        audio = str(self.find_audio(record.fields))
        try:
            return self._with_text(record, audio)
        except InputError as error:
            return dataclasses.replace(record, audio_path=file_of(audio)).with_problem(error)

    def _with_text(self, record: Row, audio: str) -> Row:
        texts = record.payload
        plain = [path for path in texts if path.suffix.lower() == ".txt"]
        subtitles = [path for path in texts if path not in plain]
        text = self._read(plain[0]) if plain else ""
        labels = parse_labels(text, str(plain[0])) if plain else None
        words = text.strip().strip("\ufeff\x1a").split() if labels is None else [cue.text for cue in labels]
        said = " ".join(words)
        is_blank = bool(plain) and not said and not subtitles and not self.spec.is_for_teacher
        if is_blank and not self.spec.is_unsifted:
            raise InputError(
                f"{plain[0]} is empty, so it has no transcript. Write what is said in it, or list the "
                'clip in a manifest with "text": "" if nothing is.',
                kind="missing_text",
            )
        fields = record.fields | {"text": said} if said or is_blank else record.fields
        row = self.row_from(record.where, fields, audio)
        if row.cut is None:
            return dataclasses.replace(row, fields=record.fields)
        if labels:
            return self._with_cues(row, labels, plain[0])
        if subtitles and (not said or (self.for_training and row.cut.duration > _LONG_SECONDS)):
            path = self._choose(subtitles, Path(audio))
            return self._with_cues(row, parse_cues(self._read(path), str(path)), path)
        return row

    def _choose(self, subtitles: list[Path], media: Path) -> Path:
        if _stem(subtitles[0]) == _stem(media) or len({path.stem for path in subtitles}) == 1:
            return subtitles[0]
        for tag in (f".{self.spec.language}".lower(), _TRANSCRIPT_TAG):
            for path in subtitles:
                if Path(path.stem).suffix.lower() == tag:
                    return path
        raise InputError(
            f"{' and '.join(path.name for path in subtitles)} could each be its text. "
            "Choose with language in the source's settings, or keep only one."
        )

    def _with_cues(self, row: Row, cues: list[Cue], path: Path) -> Row:
        cut = row.cut
        assert cut is not None
        may_linger = cut.duration > _LONG_SECONDS and all(cue.start < cut.duration for cue in cues)
        slack = _LINGERING_SECONDS if may_linger else CLEARLY_LONGER_SECONDS
        if (end := max((cue.end for cue in cues), default=0)) > cut.duration + slack:
            raise InputError(
                f"{path.name} {PAST_END} {end:g} s, but the audio ends at {cut.duration:.2f} s. "
                "Check that they belong together, and that the audio is whole.",
                kind="past_end",
            )
        supervisions = []
        for number, cue in enumerate(cues, start=1):
            start = min(cue.start, cut.duration)
            duration = round(min(cue.end, cut.duration) - start, 6)
            name = f"{path.name} cue {number}"
            supervisions.append(
                SupervisionSegment(
                    name, cut.recording_id, start, duration, cut.channel, cue.text, speaker=cue.speaker
                )
            )
        cut.supervisions = supervisions
        return dataclasses.replace(row, fields=row.fields | {"text": text_of(cut)}, portable=cut.to_dict())


class _TextFiles:
    """The text files of one folder, by the media that they belong to."""

    def __init__(self, folder: Path) -> None:
        names = []
        with suppress(OSError):  # Reported when the audio is opened.
            names = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        self.lists = [path for path in names if path.name.lower().endswith(_LIST_SUFFIX)]
        self._stems = {_stem(path) for path in names if is_media(path)}
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in names:
            stem, suffix = Path(_stem(path)), path.suffix.lower()
            if suffix in (".txt", *_SUBTITLES):
                # a.wav.txt and a.en.srt belong to a.wav too.
                is_tagged = is_media(stem) or stem.suffix.lower() == _TRANSCRIPT_TAG
                is_tagged = is_tagged or (suffix != ".txt" and bool(_LANGUAGE_TAG.fullmatch(stem.suffix)))
                owner = stem.stem if is_tagged and stem.name not in self._stems else stem.name
                self._by_stem[owner.casefold()].append(path)

    def of(self, media: Path) -> list[Path]:
        """The closest in name first."""
        stem = _stem(media)
        if stem.casefold() not in self._by_stem and (bare := _VIDEO_SIZE.sub("", stem)) not in self._stems:
            stem = bare
        found = self._by_stem.get(stem.casefold(), [])
        own = (path for path in found if _stem(path) == stem or _stem(path) not in self._stems)
        return sorted(own, key=lambda path: (_stem(path) != stem, path.suffix.lower()))


def _stem(path: Path) -> str:
    return composed(path.stem)


def _find_media(folder: Path) -> list[Path]:
    if not (found := sorted(filter(is_media, walk(folder)))):
        example = f", such as {listed}" if (listed := _first_manifest(walk(folder))) else ""
        raise InputError(
            f"{folder} holds no audio or video files. Give a folder that does, or a manifest{example}."
        )
    return found


def _first_manifest(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.suffix.lower() in _LISTING_SUFFIXES), None)


class MetadataFolder(Table):
    """A folder of audio that a metadata.csv lists, or one such folder for each split."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        if not path.is_dir() or not (tables := _metadata_files(path)) or not _is_about_audio(tables[0]):
            return False
        first = next(filter(is_media, walk(path)), None)
        if has_own_text := first is not None and first.with_suffix(".txt").is_file():
            notice_once(f"{path}: reading the files beside its audio. To read {tables[0]}, give that file.")
        return not has_own_text

    def prepare(self) -> None:
        self.tables = _metadata_files(self.path)
        if not self.tables:
            raise InputError(f"{self.path} has no metadata.csv. Add one, or leave kind out.")
        by_split = {path.parent.name: path for path in self.tables if path.parent != self.path}
        self._splits = sorted(by_split) if all(map(is_split_name, by_split)) else []
        if self._splits:
            self.tables = [by_split[split] for split in self.choose_among_files()]
        else:
            self._has_split_folders = any(
                is_split_name(path.name) for pattern in ("*/", "*/*/") for path in self.path.glob(pattern)
            )
            self.choose_by_column()
        self.num_shards = len(self.tables)

    def choose_among_rows(self, *, are_folders: bool) -> None:
        super().choose_among_rows(are_folders=self.split_column is None)

    def splits(self) -> list[str]:
        return self._splits or super().splits()

    def header(self, path: Path) -> Iterable[str]:
        return first_fields(path) if path.suffix.lower() == ".jsonl" else super().header(path)

    def split_of(self, row: Row, table: Path) -> str:
        if self.split_column is not None:
            return super().split_of(row, table)
        audio = table.absolute().parent / str(row.fields.get("audio_filepath")).replace("\\", "/")
        root = self.path.absolute()
        return folder_split(audio.relative_to(root)) if audio.is_relative_to(root) else ""

    def row_splits(self) -> Iterator[str]:
        for table in self.tables if self.split_column or self._has_split_folders else ():
            yield from (self.split_of(row, table) for row in self.records_of(table) if row.problem is None)

    def records(self, shard: int) -> Iterator[Row]:
        return self.kept(self._counted(self.tables[shard]), self.tables[shard])

    def _counted(self, table: Path) -> Iterator[Row]:
        num_rows = 0
        for row in self.records_of(table):
            num_rows += 1
            yield row
        if (num_files := sum(map(is_media, walk(table.parent)))) > num_rows:
            notice_once(
                f"{table} lists only {num_rows:,} of the {num_files:,} audio files in its folder. "
                "To read them all, pass --kind media (kind in a source's settings)."
            )

    def _rows(self, path: Path, may_be_empty: bool) -> Iterator[Row]:
        if path.suffix.lower() != ".jsonl":
            yield from super()._rows(path, may_be_empty)
            return
        for row in unskipped_rows(path, self.spec.encoding):
            try:
                fields = row.fields if row.problem else Source.fields_of(self, row)
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
            yield Row(row.where, fields, problem=row.problem, payload=[path.absolute().parent])


def _is_about_audio(path: Path) -> bool:
    if path.suffix.lower() == ".jsonl":
        return bool(could_be("audio", first_fields(path), {}))
    try:
        layout = find_layout(TableFile(path, SNIFFED), None, {})
        cells = next((cells for _, cells in cells_of(TableFile(path, SNIFFED), layout)), [])
    except InputError:
        return True  # So that the fault is reported.
    has_media = any(is_media(Path(cell)) for cell in cells)
    return has_media or not layout.has_header or bool(could_be("audio", layout.names, {}))


def _metadata_files(folder: Path) -> list[Path]:
    """The folder's own, or else those of its subfolders."""
    if (own := file_named(folder, *_METADATA)) is not None:
        return [own]
    members = member_folders(folder, lambda subfolder: file_named(subfolder, *_METADATA))
    return [path for member in members if (path := file_named(member, *_METADATA))]
