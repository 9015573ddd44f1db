"""JSON manifests, whose rows are NeMo's or Lhotse's cuts.

JSON Lines and JSON arrays are both read a row at a time, so that a broken row spoils only itself.
"""

import copy
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from nemo_like.audio.io import MEDIA_SUFFIXES
from nemo_like.data.cuts import Row, audio_sources, file_of, is_cut, text_of
from nemo_like.data.loading import probe_source, refuse_unless_stored, require_audio
from nemo_like.data.sources.base import SNIFFED, Source, row_split, split_column
from nemo_like.data.sources.kaldi import command_audio, decoded_file
from nemo_like.data.sources.paths import audio_folders, expand, find_file, recipe_folders
from nemo_like.data.sources.segments import NUM_ROWS_SAMPLED, expanded, inner_segments, with_times_checked
from nemo_like.errors import InputError, first_line
from nemo_like.files import MAX_TEXT_CHARS, NOT_UNICODE, is_unicode, numbered_lines, open_text
from nemo_like.logging import counted, notice_once

MANIFEST_SUFFIXES = (".jsonl", ".json", ".ndjson", ".manifest", ".gz")
# The first rows, which tell whether the rows are segments.
_NUM_ROWS_HELD = 200
_MAX_DEPTH = 32
_BLOCK_CHARS = 1 << 16
# A file that starts with this many broken rows is taken to be something else.
_MAX_BROKEN_AT_START = 10_000
_EXAMPLE = 'Write one object on each line, such as {"audio_filepath": "a.wav", "text": "hello"}.'
_NOT_UNICODE = f"{NOT_UNICODE[:-1]}, or name its encoding with --encoding."
_ARRAY_START = re.compile(r"\s*\[\s*(\{|\]|$)")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# pandas writes NaN for an empty cell. Not strict, so that a raw tab inside a transcript is text.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
_CUT_KEYS = frozenset(
    {"id", "type", "start", "duration", "channel", "supervisions", "features", "recording", "custom"}
    | {"tracks", "transforms"}
    | {"sampling_rate", "feat_value", "num_frames", "num_features", "frame_shift", "num_samples", "video"}
)


class Manifest(Source):
    """A JSON manifest, or the several that a shard pattern names."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        suffix = path.suffix.lower()
        if path.is_dir():
            return False
        return suffix in MANIFEST_SUFFIXES or (suffix not in MEDIA_SUFFIXES and looks_like_json(path))

    def prepare(self) -> None:
        self._paths = expand(self.path)
        self.num_shards = len(self._paths)
        self._folders = [path.absolute().parent for path in self._paths]
        self.folders = self._folders[:1]
        self.split_column = split_column(first_fields(self._paths[0]))
        self.choose_among_rows(are_folders=False)

    def files(self) -> Iterable[Path]:
        return self._paths

    def searched(self) -> Iterable[Path]:
        # Only a cut's audio has several places to be in.
        if not is_cut(first_fields(self._paths[0])):
            return []
        return cut_audio_folders(self._paths[0], self.spec.encoding, recipe_folders(self.folders[0]))

    def row_splits(self) -> Iterator[str]:
        for path in self._paths if self.split_column else ():
            rows = unskipped_rows(path, self.spec.encoding)
            yield from (row_split(row.fields, self.split_column) for row in rows if row.problem is None)

    def _understood(self, row: Row) -> dict[str, Any]:
        with suppress(InputError):  # Reported when the row is resolved.
            return self.fields_of(row)
        return {}

    def records(self, shard: int) -> Iterator[Row]:
        """The payload is the manifest's folder, if that is not the first manifest's."""
        path, folder = self._paths[shard], self._folders[shard]
        rows = unskipped_rows(path, self.spec.encoding)
        start = list(itertools.islice(rows, _NUM_ROWS_HELD))
        is_nemo = any("audio_filepath" in row.fields for row in start)
        checked = with_times_checked(
            path, start, self.spec.columns, fields_of=self._understood, needs_name=is_nemo
        )
        for row in itertools.chain(checked, rows):
            if (
                self.kept_splits
                and row.problem is None
                and not self.keeps(row_split(row.fields, self.split_column))
            ):
                continue
            if folder != self.folders[0]:
                row = Row(row.where, row.fields, problem=row.problem, payload=folder)
            # The segments in a results file are a model's, and its rows are NeMo's or cuts.
            is_plain = is_nemo or is_cut(row.fields) or self.spec.time_unit
            has_list = not is_plain and any(isinstance(value, list) for value in row.fields.values())
            if has_list and (segments := inner_segments(self._understood(row))):
                yield from expanded(row, segments)
            else:
                yield row

    def make_row(self, record: Row) -> Row:
        folder = record.payload or self.folders[0]
        if is_cut(record.fields):
            return row_from_cut(record, record.fields, recipe_folders(folder), self.spec.allow_commands)
        fields = self.fields_of(record)
        return self.row_from(record.where, fields, self.find_audio(fields, [folder]))


def unskipped_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    """A manifest's rows, but for those that NeMo's `_skipme` marks."""
    num_skipped = 0
    for row in json_rows(path, encoding):
        if row.fields.get("_skipme"):
            num_skipped += 1
        else:
            yield row
    if num_skipped:
        notice_once(f"{path}: left out {counted(num_skipped, 'row')} marked _skipme.")


def json_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Rows are numbered by line, or by place in an array, from 1."""
    rows, start = _all_rows(path, encoding), []
    for row in itertools.islice(rows, _MAX_BROKEN_AT_START):
        start.append(row)
        if row.problem is None:
            yield from start
            yield from rows
            return
    if not start:
        raise InputError(f"{path} has no rows. {_EXAMPLE}")
    raise InputError(f"No row of {path} can be read. {start[0].where}: {start[0].problem}")


def first_fields(path: Path) -> dict[str, Any]:
    """The first row's fields, which tell a manifest's kind. Empty if it cannot be read."""
    # Any bytes are Latin-1, and the names of fields are the same in it as in the file's true encoding.
    for encoding in (SNIFFED, "latin-1"):
        with suppress(InputError):
            for row in itertools.islice(_all_rows(path, encoding), 8):
                if row.fields:
                    return row.fields
    return {}


def looks_like_json(path: Path) -> bool:
    try:
        with open_text(path, SNIFFED) as file:
            return file.read(256).lstrip().startswith(("{", "["))
    except InputError:
        return False


def _all_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        is_array = _ARRAY_START.match(file.read(_BLOCK_CHARS))
        file.seek(0)
        if is_array:
            yield from _array_rows(file, path)
            return
        for number, line in numbered_lines(file, path):
            yield _parse_row(f"{path} row {number}", line.removesuffix(","))


def _array_rows(file: TextIO, path: Path) -> Iterator[Row]:
    text = file.read(_BLOCK_CHARS)
    position, number = text.index("[") + 1, 1
    while True:
        position = _BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith("]", position):
            if (text[position + 1 :] + file.read(_BLOCK_CHARS)).strip().strip("\x1a"):
                raise InputError(f"{path}: it is not valid JSON (more follows its array). {_EXAMPLE}")
            return
        try:
            value, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            # The row may only be cut short by the end of the block.
            if len(text) - position > MAX_TEXT_CHARS:
                cause = f"it is broken, or over {MAX_TEXT_CHARS:,} characters long"
            elif isinstance(error, RecursionError):
                cause = f"it nests over {_MAX_DEPTH} levels deep"
            elif more := file.read(max(_BLOCK_CHARS, len(text) - position)):
                text, position = text[position:] + more, 0
                continue
            else:
                cause = getattr(error, "msg", first_line(error)).removesuffix(" at")
            raise InputError(f"{path} row {number}: it is not valid JSON ({cause}). {_EXAMPLE}") from None
        yield _as_row(f"{path} row {number}", value, text[position:end])
        position, number = end, number + 1


def _parse_row(where: str, line: str) -> Row:
    try:
        return _as_row(where, _DECODER.decode(line), line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except RecursionError:
        cause = f"it nests over {_MAX_DEPTH} levels deep"
    except ValueError as error:
        cause = first_line(error)
    return Row(
        where, problem=f"it is not valid JSON ({cause}). {_EXAMPLE}" if is_unicode(line) else _NOT_UNICODE
    )


def _as_row(where: str, value: Any, text: str) -> Row:
    if not is_unicode(text):
        return Row(where, problem=_NOT_UNICODE)
    if not isinstance(value, dict):
        return Row(where, problem=f"it is not a JSON object. {_EXAMPLE}")
    if text.count("{") + text.count("[") > _MAX_DEPTH and _is_too_deep(value):
        return Row(where, problem=f"it nests over {_MAX_DEPTH} levels deep. {_EXAMPLE}")
    if _ESCAPED_SURROGATE.search(text) and not is_unicode(json.dumps(value, ensure_ascii=False)):
        return Row(where, problem="it has half of a surrogate pair, such as \\ud83d. Remove or complete it.")
    return Row(where, value)


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth >= _MAX_DEPTH or any(_is_too_deep(child, depth + 1) for child in children)


def row_from_cut(record: Row, cut: dict[str, Any], folders: Sequence[Path], allow_commands: bool) -> Row:
    """Resolves a record whose cut is given as Lhotse writes one. Its relative paths start from `folders`."""
    # A results file is a cut manifest with more fields, which Lhotse would refuse.
    raw = copy.deepcopy({key: value for key, value in cut.items() if key in _CUT_KEYS})
    for source in _audio_sources(raw):
        _locate(source, folders, allow_commands)
    path = next(
        (file_of(source["source"]) for source in _audio_sources(raw) if source["type"] == "file"), None
    )
    try:
        made, text = _deserialize(raw)
        require_audio(made)
        for stored in (sources := audio_sources(made)):
            if stored.type == "file":
                probe_source(stored.source, has_duration=True)
            elif not isinstance(stored.source, bytes):
                raise InputError(
                    f"its audio source of type {stored.type} holds no audio. Point it at a file.",
                    kind="missing_audio",
                )
    except InputError as error:
        return Row(record.where, record.fields, audio_path=path).with_problem(error)
    fields = record.fields if text is None else record.fields | {"text": text}
    portable = raw if all(stored.type == "file" for stored in sources) else {}
    return Row(record.where, fields, made, None, portable, path)


def _locate(source: dict[str, Any], folders: Sequence[Path], allow_commands: bool) -> None:
    """Points an audio source at an absolute path, or at the output of its command."""
    if source["type"] == "command":
        command = str(source["source"])
        decoded = decoded_file(command, folders)
        if decoded is not None and decoded.channel is None:
            audio: str | bytes = decoded.path
        else:
            audio = command_audio(command, is_allowed=allow_commands)
        source |= {"type": "file" if isinstance(audio, str) else "memory", "source": audio}
    refuse_unless_stored(source["type"])
    if source["type"] == "shar":
        raise InputError(
            "its audio is in a Shar archive, which is not beside it. Restore its recording tar.",
            kind="missing_audio",
        )
    if source["type"] == "file":
        source["source"] = find_file(str(source["source"]), folders)


def _deserialize(raw: dict[str, Any]) -> tuple[Cut, str | None]:
    try:
        cut = deserialize_cut(copy.deepcopy(raw))
        for supervision in cut.supervisions:
            float(supervision.end)
        if not 0 < cut.duration < math.inf:
            raise ValueError(f"its duration is {cut.duration}")
        return cut, text_of(cut)
    except Exception as error:  # Lhotse does not validate, so a bad field can raise anything.
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"it is not a valid Lhotse cut ({cause}). Write it again with Lhotse.") from None


def cut_audio_folders(manifest: Path, encoding: str | None, bases: Sequence[Path]) -> list[Path]:
    """The folders that a Lhotse manifest's audio is looked for in, going by its first rows."""
    rows = itertools.islice(json_rows(manifest, encoding), NUM_ROWS_SAMPLED)
    return audio_folders((source["source"] for row in rows for source in _audio_sources(row.fields)), bases)


def _audio_sources(value: Any) -> Iterator[dict[str, Any]]:
    """Finds them at any depth: tracks, custom fields and reverberation settings can hold recordings."""
    if isinstance(value, dict) and "source" in value and "type" in value and "channels" in value:
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _audio_sources(child)
