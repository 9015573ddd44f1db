"""Media files, alone or in a folder, with text beside them: .txt, .srt, .vtt or LibriSpeech's lists."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from lhotse import SupervisionSegment

from nemo_like.data.cuts import text_of
from nemo_like.data.rows import Row
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.paths import exists, is_media, walk
from nemo_like.data.sources.splits import is_split_name
from nemo_like.data.sources.texts import keyed_lines, notice_once
from nemo_like.data.sources.utterances import CLEARLY_LONGER_SECONDS, PAST_END
from nemo_like.errors import InputError
from nemo_like.files import read_text
from nemo_like.text.cues import parse_cues

_SUBTITLES = (".srt", ".vtt")
_LIST_SUFFIX = ".trans.txt"
# Beside a longer recording, subtitles are of more use to training than plain text is.
_LONG_SECONDS = 30
# The last caption of a video stays up for a few seconds, even if the video ends first.
_LINGERING_SECONDS = 4
_LANGUAGE_TAG = re.compile(r"\.[a-z]{2,3}(-\w+)?", re.IGNORECASE)
_MANIFEST_SUFFIXES = (".jsonl", ".json", ".gz", ".csv", ".tsv", ".parquet")
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".yaml", ".yml", ".zip", ".arrow")


def _first_manifest(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.suffix.lower() in _MANIFEST_SUFFIXES), None)


def find_media(folder: Path) -> list[Path]:
    if not (found := sorted(filter(is_media, walk(folder)))):
        example = f", such as {listed}" if (listed := _first_manifest(walk(folder))) else ""
        raise InputError(
            f"{folder} holds no audio or video files. Give a folder that does, or a manifest{example}."
        )
    return found


class _Beside:
    """The text files of one folder, by the media that they belong to."""

    def __init__(self, folder: Path) -> None:
        names = []
        with suppress(OSError):  # Reported when the audio is opened.
            names = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        self.lists = [path for path in names if path.name.lower().endswith(_LIST_SUFFIX)]
        self._stems = {path.stem for path in names if is_media(path)}
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in names:
            stem, suffix = Path(path.stem), path.suffix.lower()
            if suffix in (".txt", *_SUBTITLES):
                # a.wav.txt and a.en.srt belong to a.wav too.
                is_tagged = is_media(stem) or (suffix != ".txt" and _LANGUAGE_TAG.fullmatch(stem.suffix))
                owner = stem.stem if is_tagged and path.stem not in self._stems else path.stem
                self._by_stem[owner.casefold()].append(path)

    def of(self, media: Path) -> list[Path]:
        """The closest in name first."""
        found = self._by_stem.get(media.stem.casefold(), [])
        own = (path for path in found if path.stem == media.stem or path.stem not in self._stems)
        return sorted(own, key=lambda path: (path.stem != media.stem, path.suffix.lower()))


class MediaFiles(Source):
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
        if self.for_training and self.spec.split is None and len(splits := self.splits()) > 1:
            notice_once(
                f"{self.path} is read whole, with {', '.join(splits)}. To train on one, give its folder."
            )

    def splits(self) -> list[str]:
        subfolders = self.path.glob("*/") if self.path.is_dir() else ()
        return sorted(path.name for path in subfolders if is_split_name(path.name))

    def _paths(self) -> list[Path]:
        if self.path.is_dir():
            return find_media(self.path / (self.spec.split or ""))
        if self.path.suffix.lower() in (".txt", *_SUBTITLES) and exists(self.path):
            beside = _Beside(self.path.parent)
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
            path for folder in sorted({path.parent for path in paths}) for path in _Beside(folder).lists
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
        return read_text(path, self.spec.encoding, has_peers=self.path.is_dir())

    def records_of(self, paths: Iterable[Path]) -> Iterator[Row]:
        """The payload is the text files beside the media."""

        @lru_cache(maxsize=32)
        def texts_in(folder: Path) -> tuple[_Beside, dict[str, str]]:
            beside = _Beside(folder)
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

    def locate(self, record: Row) -> Row:
        located = self.with_audio(record.where, record.fields)
        return dataclasses.replace(located, payload=(located.payload, record.payload))

    def make_cut(self, located: Row) -> Row:
        audio, texts = located.payload
        plain = [path for path in texts if path.suffix.lower() == ".txt"]
        subtitles = [path for path in texts if path not in plain]
        fields = located.fields
        if plain:
            fields = fields | {"text": " ".join(self._read(plain[0]).split())}
        row = super().make_cut(dataclasses.replace(located, fields=fields, payload=audio))
        assert row.cut is not None
        if subtitles and (not plain or (self.for_training and row.cut.duration > _LONG_SECONDS)):
            return self._with_cues(row, self._choose(subtitles, Path(audio)))
        return row

    def _choose(self, subtitles: list[Path], media: Path) -> Path:
        if subtitles[0].stem == media.stem or len({path.stem for path in subtitles}) == 1:
            return subtitles[0]
        for path in subtitles:
            if Path(path.stem).suffix.lower() == f".{self.spec.language}".lower():
                return path
        raise InputError(
            f"{' and '.join(path.name for path in subtitles)} could each be its text. "
            "Choose with language in the source's settings, or keep only one."
        )

    def _with_cues(self, row: Row, path: Path) -> Row:
        cut = row.cut
        assert cut is not None
        cues = parse_cues(self._read(path), str(path))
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
