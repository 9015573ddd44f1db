"""NeMo's tarred sets, and how any tar is read. None is ever unpacked."""

import bz2
import gzip
import lzma
import mmap
import pickle
import re
import tarfile
import tempfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row, file_of, member_source
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.columns import fold_names
from nemo_like.data.sources.manifest import Manifest, first_fields, unskipped_rows
from nemo_like.data.sources.paths import exists, expand, file_named, find_file, is_media, natural_order
from nemo_like.errors import InputError, first_line
from nemo_like.logging import counted, notice_once

_MANIFESTS = ("tarred_audio_manifest.json", "tarred_audio_manifest.jsonl")
# Further rows of one recording are written as a-sub1.wav, a-sub2.wav and so on.
_SUB_ROW = re.compile(r"-sub\d+(?=(\.\w+)?$)")
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# A compressed member is held in memory, and a small archive can claim any size.
_MAX_MEMBER_BYTES = 1 << 31
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class Tarred(Source):
    """A manifest whose rows name members of audio_0.tar, audio_1.tar and so on."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        if path.is_dir():
            return any(map(_is_tar, path.glob("*.t*"))) and bool(_manifests_in(path))
        if _is_tar(path):
            return True
        if not Manifest.detects(path):
            return False
        first = expand(path)[0]
        fields = first_fields(first)
        is_loose = exists(file_of(find_file(str(fields.get("audio_filepath")), [first.parent])))
        return "shard_id" in fields and not is_loose and bool(_tars_near(first.parent))

    def prepare(self) -> None:
        given = expand(self.path)
        self._is_chosen = self.spec.tars is not None or _is_tar(self.path)
        folder = self.path if self.path.is_dir() else given[0].parent
        if self.spec.tars is None and len({path.parent for path in given}) > 1:
            raise InputError(f"{self.path} covers several tarred sets. Give each folder as a source.")
        self._manifests = _manifests_in(folder) if self.path.is_dir() or _is_tar(self.path) else given
        if self.spec.tars is not None:
            pattern = Path(self.spec.tars).expanduser()
            try:
                self._tars = expand(folder / pattern, must_exist=True)
            except InputError:
                self._tars = expand(pattern, must_exist=True)
        else:
            self._tars = expand(self.path, must_exist=True) if _is_tar(self.path) else _tars_near(folder)
        if not self._manifests or not self._tars:
            raise InputError(
                f"{self.path} has no {'tars' if self._manifests else _MANIFESTS[0]} beside it. Give the "
                "manifest as DATA, and its archives with --tars (tars in a source's settings). "
                "Unpack an archive that is not one of NeMo's."
            )
        numbers = [list(map(_number, paths)) for paths in (self._manifests, self._tars)]
        self._is_paired = len(self._tars) > 1 and numbers[0] == numbers[1]
        self.num_shards = len(self._tars)
        self.is_sequential = any(map(is_compressed, self._tars))

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_spool", "_shard_by_member")
        }

    def files(self) -> Iterable[Path]:
        return [*self._manifests, *self._tars]

    @cached_property
    def _shard_by_member(self) -> dict[str, int]:
        exact = {name: shard for shard, tar in enumerate(self._tars) for name in _names_in(tar)}
        return {_any_format(name): shard for name, shard in exact.items()} | exact

    def _member_names(self, row: Row) -> list[str]:
        """The names that the row's audio may have in a tar."""
        try:
            name = str(fold_names(self.fields_of(row)).get("audio_filepath")).removeprefix("./")
        except InputError:
            return []
        names = [name, _SUB_ROW.sub("", name)]
        return [*names, *map(_any_format, names)]

    def _placed(self) -> Iterator[tuple[int, Row]]:
        """Each row of the manifests, with the shard that has its audio."""
        numbers = [_number(tar) for tar in self._tars]
        by_number = {number: shard for shard, number in enumerate(numbers) if number is not None}
        is_numbered, num_left_out = len(by_number) == len(numbers), 0
        for row in (row for path in self._manifests for row in unskipped_rows(path, self.spec.encoding)):
            number = row.fields.get("shard_id")
            if row.problem is not None:
                yield 0, row
            elif number is None or not is_numbered:
                shards = map(self._shard_by_member.get, self._member_names(row))
                yield next((shard for shard in shards if shard is not None), 0), row
            elif str(number) in by_number:
                yield by_number[str(number)], row
            elif self._is_chosen:
                num_left_out += 1
            else:
                problem = f"its shard, audio_{number}.tar, is not in {self._tars[0].parent}. Restore it."
                yield self.num_shards - 1, row.with_problem(InputError(problem, "missing_audio"))
        if num_left_out:
            notice_once(f"{self.path}: left out {counted(num_left_out, 'row')} whose tars were not named.")

    @cached_property
    def _spool(self) -> "_Spool":
        return _Spool(self._placed())

    def _rows(self, shard: int) -> Iterator[Row]:
        if self._is_paired:
            return unskipped_rows(self._manifests[shard], self.spec.encoding)
        return self._spool.rows(shard)

    def records(self, shard: int) -> Iterator[Row]:
        """In the order of the tar. The payload is the member."""
        waiting: dict[int, Row] = {}
        places: dict[str, list[int]] = defaultdict(list)
        for place, row in enumerate(self._rows(shard)):
            if row.problem is not None:
                yield row
                continue
            waiting[place] = row
            for name in self._member_names(row):
                places[name].append(place)
        tar, damage = self._tars[shard], None
        kind: str | None = "missing_audio"
        if any(map(_SUB_ROW.search, places)):
            # A member can itself be called a-sub1.wav, and then a.wav is another recording.
            for name in filter(_SUB_ROW.search, _names_in(tar)):
                own, plain = places.get(_any_format(name), []), _SUB_ROW.sub("", name)
                for key in (plain, _any_format(plain)):
                    places[key] = [place for place in places[key] if place not in own]

        def places_of(name: str) -> list[int]:
            return places.get(name) or places.get(_any_format(name), [])

        try:
            for name, member in members_of(tar, lambda name: bool(places_of(name))) if waiting else ():
                for place in places_of(name):
                    if place in waiting:
                        row = waiting.pop(place)
                        yield Row(row.where, row.fields, payload=member)
        except InputError as error:
            damage, kind = str(error), error.kind
            if not waiting:
                yield Row(str(tar), problem=damage, audio_path=str(tar), problem_kind=kind)
        for row in waiting.values():
            problem = (
                damage or f"its audio is not in the shard {tar}. Check that the shard is whole, and its own."
            )
            yield Row(row.where, row.fields, problem=problem, audio_path=str(tar), problem_kind=kind)


def _tars_near(folder: Path) -> list[Path]:
    """Sharded manifests lie in a subfolder."""
    for place in (folder, folder.absolute().parent):
        tars = [path for path in place.glob("*.t*") if _is_tar(path) and path.name[0] != "."]
        if tars:
            return sorted(
                [path for path in tars if path.name.startswith("audio_")] or tars, key=natural_order
            )
    return []


def _manifests_in(folder: Path) -> list[Path]:
    if (whole := file_named(folder, *_MANIFESTS)) is not None:
        return [whole]
    if sharded := sorted(folder.glob("sharded_manifests/*.json*"), key=natural_order):
        return sharded
    others = [path for path in folder.glob("*.json*") if "shard_id" in first_fields(path)]
    return others if len(others) == 1 else []


def _number(path: Path) -> str | None:
    numbers = re.findall(r"\d+", path.name.partition(".tar")[0])
    return str(int(numbers[-1])) if numbers else None


def _any_format(name: str) -> str:
    """With --force_codec, NeMo stores a.flac and still lists a.wav."""
    return f"{name.rpartition('.')[0]}.*" if is_media(Path(name)) else name


def _names_in(tar: Path) -> Iterator[str]:
    with suppress(InputError):  # Reported when the shard is read.
        yield from (name for name, _ in members_of(tar, lambda name: False))


class _Spool:
    """Rows sorted by shard on disk, so that one manifest is parsed once however many tars it covers."""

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


def members_of(
    path: Path, is_wanted: Callable[[str], bool] = lambda name: True
) -> Iterator[tuple[str, str | bytes]]:
    """Each file's name, and its place in the tar or, if that is compressed, its bytes."""
    try:
        for name, content in _members(path, is_wanted):
            yield name.removeprefix("./"), content
    except FileNotFoundError:
        raise InputError(f"the shard {path} does not exist. Restore it.", kind="missing_audio") from None
    except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"the shard {path} is damaged ({first_line(error)}). Copy or write it again.",
            kind="unreadable_audio",
        ) from None


def _is_tar(path: Path) -> bool:
    return path.name.lower().endswith(_TAR_SUFFIXES)


def _opener(path: Path) -> Callable[..., Any] | None:
    try:
        with path.open("rb") as file:
            head = file.read(262)
    except OSError:
        return None  # Reported when it is read.
    if head.endswith(b"ustar"):
        return None
    return next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)


def is_compressed(path: Path) -> bool:
    return _opener(path) is not None


def _entries(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while (entry := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        if entry.isfile():
            yield entry


def _members(path: Path, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, str | bytes]]:
    if (opener := _opener(path)) is None:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            size, absolute = path.stat().st_size, path.absolute()
            for entry in _entries(archive):
                if entry.offset_data + entry.size > size:
                    raise EOFError("it is cut off")
                yield entry.name, member_source(absolute, entry.offset_data, entry.size)
            # tarfile stops at a bad header without a word. A whole archive goes on with zeros.
            file.seek(archive.offset)
            if any(file.read(tarfile.BLOCKSIZE)):
                raise tarfile.ReadError(f"a bad header at byte {archive.offset:,}")
        return
    with opener(path, "rb") as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for entry in _entries(archive):
            if entry.size > _MAX_MEMBER_BYTES:
                raise tarfile.ReadError(f"{entry.name} is over the limit of {_MAX_MEMBER_BYTES:,} bytes")
            content = archive.extractfile(entry) if is_wanted(entry.name) else None
            yield entry.name, b"" if content is None else content.read()
        stream.read(1 << 20)  # The checksum is at the end.
