"""Hugging Face data sets: streamed from the Hub, or as local Parquet files."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from nemo_like.data.codec_rows import has_tokens
from nemo_like.data.cuts import Row
from nemo_like.data.sources.base import (
    Source,
    folder_split,
    is_split_name,
    purpose_of,
    row_split,
    split_column,
)
from nemo_like.data.sources.columns import (
    could_be,
    in_seconds,
    nested_span,
    standard_header,
    time_units,
    with_vague_span,
)
from nemo_like.data.sources.paths import expand, is_media, natural_order, walk
from nemo_like.data.sources.segments import with_times_checked
from nemo_like.errors import InputError, first_line
from nemo_like.logging import notice_once

# Rows carry their audio, so few are held at once.
_ROWS_AT_ONCE = 16
# A Path keeps only one of the two slashes.
_ID = re.compile(
    r"hf://?(?:datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(?::(?P<split>[\w.-]+))?/?"
)
# Up to this size, training copies the audio into its cache, and can then shuffle it freely.
MAX_INDEXED_BYTES = 2 * 10**9
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*|[-_]\d{4,}$")


class _ArrowSource(Source):
    """A source whose shards come as Arrow batches."""

    def _records_in(self, batches: Iterable[Any], name: str) -> Iterator[Row]:
        """The payload is the audio's bytes, if the table holds them."""
        return with_times_checked(name, _records(self, batches, name), self.spec.columns)

    def fields_of(self, record: Row) -> dict[str, Any]:
        return record.fields


class Hub(_ArrowSource):
    """A data set on the Hugging Face Hub, streamed: hf://owner/name, or hf://owner/name@revision."""

    is_sequential = True

    @classmethod
    def detects(cls, path: Path) -> bool:
        return path.parts[:1] == ("hf:",)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The client raises its own errors, Arrow's and its HTTP library's.
            raise InputError(
                f"{self._name} did not load from the Hub ({first_line(error).rstrip('.')}). Check the name "
                "and the connection; a private or gated set needs `hf auth login`."
            ) from error

    def prepare(self) -> None:
        if (match := _ID.fullmatch(str(self.spec.path))) is None:
            raise InputError(
                f"{self.spec.path} is no data set's id. Write hf://owner/name, and choose a part of it with "
                "--subset and --split (subset and split in a source's settings)."
            )
        self._id, self._name = match["id"], f"hf://{match['id']}"
        datasets = _hub_package("datasets", self._name)
        with self._explained():
            # Pinned, so that every process and every later run reads the same rows.
            api = _hub_package("huggingface_hub", self._name).HfApi(endpoint=datasets.config.HF_ENDPOINT)
            self._commit = api.dataset_info(self._id, revision=match["revision"]).sha
            location = f"hf://datasets/{self._id}"
            try:
                builder = datasets.load_dataset_builder(location, self.spec.subset, revision=self._commit)
            except ValueError as error:
                if not re.search("Config name is missing|BuilderConfig", str(error)):
                    raise
                names = datasets.get_dataset_config_names(location, revision=self._commit)
                raise InputError(
                    f"{self._name} has the subsets: {', '.join(names)}. "
                    "Choose one with --subset (subset in a source's settings)."
                ) from None
            builder.config.decode_num_threads = 0  # Or it would decode the audio, which is our job.
            streams = builder.as_streaming_dataset()
        self._splits = [str(split) for split in streams]
        self._shards = []
        for split in self.choose_among_files(match["split"]):
            stream = streams[split]
            # With its features, the client would put audio through torchcodec, which needs a system FFmpeg.
            stream.info.features = None
            self._shards += [(split, stream, index) for index in range(stream.num_shards)]
        self.num_shards = len(self._shards)
        self._is_chosen = (self.spec.split or match["split"]) is not None

    def splits(self) -> list[str]:
        return self._splits

    def files(self) -> list[Any]:
        return []

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self._id, self._commit]

    def _batches(self, shard: int) -> Iterator[Any]:
        _, stream, index = self._shards[shard]
        with self._explained():
            # `iter`, unlike a plain loop, does not split the shard among loader workers again.
            batches = stream.shard(stream.num_shards, index).iter(_ROWS_AT_ONCE)
            yield from map(_hub_package("pyarrow", self._name).table, batches)

    def records(self, shard: int) -> Iterator[Row]:
        name = f"{self._name} {self._shards[shard][0]}" + (f" shard {shard}" if self.num_shards > 1 else "")
        for row in self._records_in(self._batches(shard), name):
            # A set that was uploaded whole is all "train" to the Hub, and a column may say otherwise.
            own = row_split(row.fields, split_column(row.fields))
            if self.for_training and not self._is_chosen and purpose_of(own) not in (None, "training"):
                notice_once(f"{self._name}: leaving out the rows whose own split is {own}.")
            else:
                yield row

    def make_row(self, record: Row) -> Row:
        audio, path = record.payload, str(record.fields.get("audio_filepath"))
        if audio is None and has_tokens(record.fields):
            return self.row_from(record.where, record.fields, None)
        if audio is None:
            # Only its own files: what a remote row says must not open a local file or another host.
            own = re.escape(f"hf://datasets/{self._id}@{self._commit}/")
            if not re.fullmatch(rf"(zip://[^:]+::)?{own}[^:]+", path):
                raise InputError(
                    f"its audio, {path[:200]}, is not in the data set. Use one that holds its audio.",
                    kind="missing_audio",
                )
            opener = _hub_package("datasets.utils.file_utils", self._name).xopen
            with self._explained(), opener(path, "rb") as file:
                audio = file.read()
        return self.row_from(record.where, record.fields, audio)


class Parquet(_ArrowSource):
    """Local Parquet: one file, a pattern, or a folder as the Hugging Face Hub lays one out."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        if not path.is_dir():
            return _is_parquet(path)
        found = False
        for file in walk(path):
            if is_media(file):
                return False
            found = found or _is_parquet(file)
        return found

    def prepare(self) -> None:
        _hub_package("pyarrow.parquet", self.path)
        self._by_split: dict[str, list[Path]] = {}
        self._paths = self._chosen_files() if self.path.is_dir() else expand(self.path, must_exist=True)
        self._choose_rows()
        self.num_shards = len(self._paths)
        self.is_sequential = sum(path.stat().st_size for path in self._paths) > MAX_INDEXED_BYTES
        self.folders = list(dict.fromkeys([self._paths[0].absolute().parent, *self.folders]))

    def _chosen_files(self) -> list[Path]:
        subsets: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in sorted(filter(_is_parquet, walk(self.path)), key=natural_order):
            subset, split = _place(path, self.path)
            subsets[subset or "default"][split or "unnamed"].append(path)
        subset = self.spec.subset or (next(iter(subsets)) if len(subsets) == 1 else "")
        if subset not in subsets:
            raise InputError(
                f"{self.path} has the subsets: {', '.join(subsets) or 'none'}. "
                "Choose one with --subset (subset in a source's settings)."
            )
        self._by_split = dict(subsets[subset])
        if list(self._by_split) == ["unnamed"]:
            return self._by_split.pop("unnamed")
        if len(self._by_split) == 1 and self._has_own_splits(paths := next(iter(self._by_split.values()))):
            self._by_split = {}
            return paths
        return [path for split in self.choose_among_files() for path in self._by_split[split]]

    def _column(self, paths: list[Path]) -> Iterator[str]:
        """Each row's split, if a column has it."""
        for path in paths:
            with self._opened(path) as file:
                if (column := split_column(file.schema_arrow.names)) is None:
                    return
                for batch in file.iter_batches(columns=[column], use_threads=False):
                    yield from (row_split(fields, column) for fields in batch.to_pylist())

    def _has_own_splits(self, paths: list[Path]) -> bool:
        """A set that was saved whole is all "train" by its file names, and a column may say otherwise."""
        with suppress(InputError):  # Reported when the shard is read.
            return len(set(filter(is_split_name, self._column(paths)))) > 1
        return False

    def _folder_split(self, path: Path) -> str:
        return folder_split(path.relative_to(self.path)) if self.path.is_dir() else ""

    def _choose_rows(self) -> None:
        if self.has_splits_apart:
            return
        self._listed = self._paths
        if any(map(self._folder_split, self._listed)):
            self.choose_among_rows(are_folders=True)
            self._paths = [
                path for path in self._listed if self.keeps(self._folder_split(path))
            ] or self._listed
            return
        with suppress(InputError), self._opened(self._paths[0]) as file:  # Reported when it is read.
            self.split_column = split_column(file.schema_arrow.names)
        self.choose_among_rows(are_folders=False)

    def row_splits(self) -> Iterable[str]:
        return self._column(self._listed) if self.split_column else map(self._folder_split, self._listed)

    def splits(self) -> list[str]:
        return list(self._by_split) or super().splits()

    def files(self) -> Iterable[Path]:
        return self._paths

    def searched(self) -> Iterable[Path]:
        return self.folders

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        parquet, arrow = _hub_package("pyarrow.parquet", path), _hub_package("pyarrow", path)
        try:
            # Buffered, since a row group of audio can be gigabytes.
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (arrow.ArrowException, OSError) as error:
            raise InputError(
                f"The shard {path} is damaged ({first_line(error)}). Copy or write it again.",
                kind="unreadable_audio",
            ) from None

    def _batches(self, path: Path) -> Iterator[Any]:
        with self._opened(path) as file:
            if not file.metadata.num_rows and self.num_shards == 1:
                raise InputError(f"{path} has no rows. Give a file that has some.")
            yield from file.iter_batches(_ROWS_AT_ONCE, use_threads=False)

    def records(self, shard: int) -> Iterator[Row]:
        rows = self._records_in(self._batches(self._paths[shard]), str(self._paths[shard]))
        if self.split_column is None:
            return rows
        return (row for row in rows if self.keeps(row_split(row.fields, self.split_column)))


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _place(path: Path, root: Path) -> tuple[str, str]:
    """The subset and split of data/train-00000-of-00002.parquet, de/test/0000.parquet and the like."""
    folders, stem = path.relative_to(root).parts[:-1], _SHARD_NUMBER.sub("", path.stem)
    if is_split_name(stem) or "-of-" in path.stem:
        return "/".join(name for name in folders if name not in ("data", stem)), stem
    # The Hub converts only the start of a large split, and names its folder so.
    if folders and is_split_name(split := folders[-1].removeprefix("partial-")):
        return "/".join(name for name in folders[:-1] if name != "data"), split
    return "", ""


def _records(source: Source, batches: Iterable[Any], name: str) -> Iterator[Row]:
    number, schema, names = 0, None, []
    for batch in batches:
        if batch.schema != schema:
            schema, names = batch.schema, _standard_names(source, batch, name)
            units = time_units(schema.names, names, source.spec.time_unit)
        for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            number += 1
            fields = {name: value for name, value in zip(names, values, strict=True) if value is not None}
            fields |= {field: in_seconds(fields[field], units[field]) for field in units.keys() & fields}
            audio = fields.get("audio_filepath")
            if isinstance(audio, dict) and audio.get("bytes") is None and audio.get("array") is None:
                fields |= nested_span(audio, source.spec.time_unit)
            if isinstance(audio, dict):
                fields["audio_filepath"] = audio.get("path")
                audio = _as_wav(audio) if audio.get("array") is not None else audio.get("bytes")
            plain = _plain(fields)
            if isinstance(audio, bytes) and not plain.get("audio_filepath"):
                plain["audio_filepath"] = f"{name} row {number}"
            yield Row(f"{name} row {number}", plain, payload=audio if isinstance(audio, bytes) else None)


def _standard_names(source: Source, batch: Any, name: str) -> list[str]:
    columns, schema = dict(source.spec.columns), batch.schema
    embedded = [field.name for field in schema if _holds_audio(field.type)]
    embedded = could_be("audio", embedded, columns) or ([] if "audio" in columns else embedded)
    if len(embedded) == 1:
        # Beside the audio itself, a path and times say where the clip once came from.
        columns = {
            "audio": embedded[0],
            "end": None,
            "offset": "offset" if "offset" in schema.names else None,
        } | columns
    elif not embedded:
        columns = dict(with_vague_span(columns, schema.names, batch.to_pylist()))
    languages = could_be("language", schema.names, columns)
    if "language" not in columns and any("int" in str(schema.field(name).type) for name in languages):
        columns["language"] = None  # A class's number is no code.
    return standard_header(
        name, schema.names, columns, with_text=source.with_text, needs_text=source.needs_text
    )


def _hub_package(name: str, data: object) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"{data} needs a package that does not load ({first_line(error)}). "
            "Run: pip install 'nemo_like[hub]'"
        ) from None


def _holds_audio(kind: Any) -> bool:
    """Whether a column of this Arrow type can be audio itself, rather than a file's name."""
    if str(kind).startswith("struct"):
        return bool({field.name for field in kind} & {"bytes", "array"})
    return "binary" in str(kind)


def _plain(value: Any) -> Any:
    """The value as JSON can hold it, since results repeat a row's fields."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items() if not isinstance(item, bytes)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _as_wav(audio: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    try:
        samples = np.asarray(audio["array"], dtype=np.float32)
        soundfile.write(file, samples.T, int(audio["sampling_rate"]), format="WAV", subtype="FLOAT")
    except (KeyError, TypeError, ValueError, soundfile.SoundFileError):
        return b""
    return file.getvalue()
