"""Kaldi's data folders, and the shell commands that they and Lhotse's cuts give as audio.

A command that only decodes a file is not run: the file is read in its place.
"""

import dataclasses
import hashlib
import itertools
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lhotse import MonoCut

from nemo_like.data.cuts import Row, member_source
from nemo_like.data.sources.base import BAD_BYTES, Source
from nemo_like.data.sources.paths import audio_folders, exists, file_named, find_file, recipe_folders, stamps
from nemo_like.data.sources.segments import NUM_ROWS_SAMPLED
from nemo_like.errors import InputError
from nemo_like.files import cache_folder, is_unicode, numbered_lines, open_text, staged_file

_FIELDS = {"text": "text", "utt2spk": "speaker", "utt2lang": "lang"}
_KALDI_NAME = re.compile(r"wav\.scp|segments|text|(utt|spk|reco)2\w+", re.IGNORECASE)
_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")
_MAX_SECONDS = 600
_MAX_PARSED_CHARS = 10_000
# Whole command lines, with FILE for the one input. Rates, depths and a mix-down are what loading does anyway.
_SOX_OUTPUT = r"(-[rbet] ?\S+|--(rate|bits|encoding|type)[ =]\S+|-c ?[12]|--channels[ =][12])"
_FFMPEG_QUIET = r"(-(loglevel|v) \S+|-nostdin|-hide_banner|-y)"
_DECODERS = [
    re.compile(pattern)
    for pattern in (
        r"flac(?=.* (-[cs]*d[cs]*|--decode)\b)( (-[cds]+|--(decode|stdout|silent|totally-silent)|FILE))+",
        rf"sox( (-[qDRG]|-V\d?|-t ?(wav|flac|mp3|sph|ogg|opus)))* FILE( {_SOX_OUTPUT})+ -"
        r"( remix (?P<channel>[1-9]))?( (rate( -[qlmhv])? \d+k?|channels 1))*",
        r"sph2pipe( (-f (wav|rif|sph)|-p|-c (?P<channel>[12])|FILE))+",
        rf"ffmpeg( {_FFMPEG_QUIET})* -i FILE( ({_FFMPEG_QUIET}|-vn|-f wav|-ar \d+|-ac 1|-acodec pcm_s16le))+"
        r" (-|pipe:1?)",
        r"cat FILE",
    )
]
# Segments of one recording are resolved side by side, and should not each run its command.
_LOCKS = [threading.Lock() for _ in range(64)]


class Kaldi(Source):
    """A Kaldi data folder: wav.scp, with text, segments, utt2spk and utt2lang if it has them."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        if path.is_dir():
            return file_named(path, "wav.scp", "feats.scp") is not None
        return bool(_KALDI_NAME.fullmatch(path.name)) and bool(file_named(path.parent, "wav.scp"))

    def prepare(self) -> None:
        folder = self.path if self.path.is_dir() else self.path.parent
        self._files = {
            name: path for name in ("wav.scp", "segments", *_FIELDS) if (path := file_named(folder, name))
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
        unlisted, number = dict.fromkeys(tables["text"] if self.with_text else ()), 0
        for number, key, value in self._lines(listing):
            where, recording, problem, channel = f"{self._files[listing]} row {number}", key, None, None
            fields: dict[str, Any] = {"id": key} | {
                field: table[key] for field, table in tables.items() if key in table
            }
            unlisted.pop(key, None)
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
        for number, key, text in self._lines("text") if unlisted else ():
            if key in unlisted:
                problem = (
                    f"{listing} does not list {key}, so its text has no audio. Add it, or remove the row."
                )
                where = f"{self._files['text']} row {number}"
                yield Row(where, {"id": key, "text": text}, problem=problem, problem_kind="missing_audio")

    def make_row(self, record: Row) -> Row:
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
        row = self.row_from(record.where, fields, audio)
        return row if channel is None else _on_channel(row, channel)


def keyed_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str, str]]:
    """The number, first word and rest of each line, as Kaldi and LibriSpeech list things."""
    with open_text(path, encoding) as file:
        for number, line in numbered_lines(file, path):
            if not is_unicode(line):
                raise InputError(f"{path} row {number}: {BAD_BYTES}")
            key, *rest = line.split(maxsplit=1) or [""]
            yield number, key, "".join(rest)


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


def _on_channel(row: Row, channel: int) -> Row:
    if (cut := row.cut) is None or (channel == 0 and cut.recording.num_channels == 1):
        return row
    if channel >= (count := cut.recording.num_channels):
        message = f"it asks for channel {channel + 1}, and its audio has {count}. Correct that."
        return row.with_problem(InputError(message))
    supervisions = [dataclasses.replace(supervision, channel=channel) for supervision in cut.supervisions]
    cut = MonoCut(cut.id, cut.start, cut.duration, channel, supervisions, None, cut.recording, cut.custom)
    return dataclasses.replace(row, cut=cut, portable=cut.to_dict())


@dataclass(frozen=True)
class DecodedFile:
    """The file that a command decodes, and the channel that it takes."""

    path: str
    # From 0. None is all of them.
    channel: int | None = None


def decoded_file(command: str, folders: Sequence[Path]) -> DecodedFile | None:
    """The file that `command` decodes, if it does no more than that."""
    words = _words(command)
    # What a shell would act on. Single quotes keep all of it as text, and double quotes most.
    outside = re.sub(r"""'[^']*'|"[^"$`]*"|\\.""", "", command)
    if not words or len(words) > 32 or re.search(r"[|&;<>()$`*?]", outside):
        return None
    program = Path(words[0]).name
    for index, word in enumerate(words[1:], start=1):
        line = " ".join([program, *words[1:index], "FILE", *words[index + 1 :]])
        for decoder in _DECODERS if not word.startswith("-") else ():
            if (match := decoder.fullmatch(line)) and line.count("FILE") == 1:
                channel = match.groupdict().get("channel")
                return DecodedFile(find_file(word, folders), None if channel is None else int(channel) - 1)
    return None


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command) if len(command) < _MAX_PARSED_CHARS else []
    except ValueError:
        return []


def command_audio(command: str, *, is_allowed: bool) -> str | bytes:
    """Runs the command once, and gives its output as a file in the cache, or as bytes if there is none."""
    if not is_allowed:
        raise InputError(
            f"its audio comes from a command ({' '.join(command.split())[:80]}), and nemo_like neither runs "
            "nor fetches what data names. If you trust it, pass --allow-commands (allow_commands in a "
            "source's settings).",
            kind="command",
        )
    # It runs again if a file that it reads has changed.
    words = _words(re.sub(r""">+\s*('[^']*'|"[^"]*"|\S+)""", "", command))
    inputs = list(stamps(Path(word) for word in words if exists(word) and Path(word).is_file()))
    key = hashlib.sha256(repr((command, Path.cwd(), inputs)).encode()).hexdigest()[:32]
    path = cache_folder().absolute() / "commands-1" / f"{key}.audio"
    with _LOCKS[int(key, 16) % len(_LOCKS)]:
        if not exists(path):
            audio = _run(command)
            try:
                with staged_file(path) as staging:
                    staging.write_bytes(audio)
            except OSError:
                return audio
    return str(path)


def _run(command: str) -> bytes:
    try:
        done = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"its command ran for over {_MAX_SECONDS} s. Save its output as a file.", kind="command"
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(f"its command could not be started ({error}). Correct it.", kind="command") from None
    if done.returncode or not done.stdout:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise InputError(
            f"its command gave no audio (exit code {done.returncode}: {said}). "
            "Check that its programs are installed, and that its paths hold from the working folder.",
            kind="command",
        )
    return done.stdout


def _new_locks() -> None:
    _LOCKS[:] = [threading.Lock() for _ in _LOCKS]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_locks)
