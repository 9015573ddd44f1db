"""A Kaldi data folder: wav.scp, with text, segments, utt2spk and utt2lang if it has them."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row, member_source
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.commands import command_audio, decoded_file
from nemo_like.data.sources.paths import audio_folders, exists, find_file, named, recipe_folders
from nemo_like.data.sources.segments import NUM_ROWS_SAMPLED
from nemo_like.data.sources.texts import keyed_lines
from nemo_like.data.sources.utterances import on_channel
from nemo_like.errors import InputError

_FIELDS = {"text": "text", "utt2spk": "speaker", "utt2lang": "lang"}
_KALDI_NAME = re.compile(r"wav\.scp|segments|text|(utt|spk|reco)2\w+", re.IGNORECASE)
_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")


def _archived(path: str, offset: int) -> str:
    """wav-copy stores whole WAV files one after another, and each header gives its size."""
    try:
        with Path(path).open("rb") as file:
            file.seek(offset)
            head = file.read(8)
    except OSError:
        return path  # Opening it as audio explains the failure.
    if head[:4] != b"RIFF":
        raise InputError(f"{path} has no WAV data at byte {offset}. Point wav.scp at audio, not at features.")
    return member_source(Path(path), offset, 8 + int.from_bytes(head[4:], "little"))


class Kaldi(Source):
    @classmethod
    def detects(cls, path: Path) -> bool:
        if path.is_dir():
            return named(path, "wav.scp", "feats.scp") is not None
        return bool(_KALDI_NAME.fullmatch(path.name)) and bool(named(path.parent, "wav.scp"))

    def prepare(self) -> None:
        folder = self.path if self.path.is_dir() else self.path.parent
        self._files = {
            name: path for name in ("wav.scp", "segments", *_FIELDS) if (path := named(folder, name))
        }
        if "wav.scp" not in self._files:
            raise InputError(f"{folder} has no wav.scp. Stored features cannot be used, so list its audio.")
        self.folders = recipe_folders(folder.absolute())

    def files(self) -> Iterable[Path]:
        return self._files.values()

    def searched(self) -> Iterable[Path]:
        entries = (entry for _, _, entry in itertools.islice(self._lines("wav.scp"), NUM_ROWS_SAMPLED))
        return audio_folders((word.strip("\"'") for entry in entries for word in entry.split()), self.folders)

    def _lines(self, name: str) -> Iterator[tuple[int, str, str]]:
        return keyed_lines(self._files[name], self.spec.encoding)

    def _table(self, name: str) -> dict[str, str]:
        table: dict[str, str] = {}
        for number, key, value in self._lines(name) if name in self._files else ():
            if table.setdefault(key, value) != value:
                raise InputError(f"{self._files[name]} row {number} lists {key} a second time. Keep one.")
        return table

    def records(self, shard: int) -> Iterator[Row]:
        """The payload is the recording's entry in wav.scp, and the segment's channel."""
        recordings = self._table("wav.scp")
        tables = {field: self._table(name) for name, field in _FIELDS.items()}
        listing = "segments" if "segments" in self._files else "wav.scp"
        unheard, number = dict.fromkeys(tables["text"] if self.with_text else ()), 0
        for number, key, value in self._lines(listing):
            where, recording, problem, channel = f"{self._files[listing]} row {number}", key, None, None
            fields: dict[str, Any] = {"id": key} | {
                field: table[key] for field, table in tables.items() if key in table
            }
            unheard.pop(key, None)
            if listing == "segments":
                if len(parts := value.split()) in (3, 4):
                    recording, fields["offset"] = parts[:2]
                    channel = int(parts[3]) if re.fullmatch("[0-9]{1,3}", "".join(parts[3:])) else None
                    if not re.fullmatch(r"-1([.,]0*)?", parts[2]):  # That means the recording's end.
                        fields["ends_at"] = parts[2]
                else:
                    problem = "it is not a segment. Write: utterance recording start end."
            kind = None
            if problem is None and not recordings.get(recording):
                kind = "missing_audio"
                problem = f"wav.scp gives no audio for the recording {recording}. Add it, or remove the row."
            payload = (recordings.get(recording), channel)
            yield Row(where, fields, problem=problem, payload=payload, problem_kind=kind)
        if not number:
            raise InputError(f"{self._files[listing]} has no rows. List the audio in it.")
        for number, key, text in self._lines("text") if unheard else ():
            if key in unheard:
                problem = (
                    f"{listing} does not list {key}, so its text has no audio. Add it, or remove the row."
                )
                where = f"{self._files['text']} row {number}"
                yield Row(where, {"id": key, "text": text}, problem=problem, problem_kind="missing_audio")

    def locate(self, record: Row) -> Row:
        entry, channel = record.payload
        audio: str | bytes
        if not entry.endswith("|"):
            audio = find_file(entry.strip("\"'"), self.folders)
            if not exists(audio) and (match := _IN_ARCHIVE.fullmatch(entry)):
                audio = _archived(find_file(match[1], self.folders), int(match[2]))
        elif (decoded := decoded_file(entry[:-1], self.folders)) is not None:
            audio, channel = decoded.path, channel if decoded.channel is None else decoded.channel
        else:
            audio = command_audio(entry[:-1], is_allowed=self.spec.allow_commands)
        fields = dict(record.fields)
        for name in fields.keys() & {"offset", "ends_at"}:
            # Kaldi writes no thousands separator, so a comma is a decimal one.
            if re.fullmatch(r"[0-9]+([.,][0-9]*)?", fields[name]):
                fields[name] = float(fields[name].replace(",", "."))
        if isinstance(audio, str):
            fields["audio_filepath"] = audio
        return dataclasses.replace(self.with_audio(record.where, fields, audio), payload=(audio, channel))

    def make_cut(self, located: Row) -> Row:
        audio, channel = located.payload
        row = super().make_cut(dataclasses.replace(located, payload=audio))
        assert row.cut is not None
        if channel is None or (channel == 0 and row.cut.recording.num_channels == 1):
            return row
        cut = on_channel(row.cut, channel)
        return dataclasses.replace(row, cut=cut, portable=cut.to_dict())
