"""Walks through a tar, which is never unpacked."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import member_source
from nemo_like.errors import InputError, first_line

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# A compressed member is held in memory, and a small archive can claim any size.
MAX_MEMBER_BYTES = 1 << 31
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def is_tar(path: Path) -> bool:
    return path.name.lower().endswith(TAR_SUFFIXES)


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
            if entry.size > MAX_MEMBER_BYTES:
                raise tarfile.ReadError(f"{entry.name} is over the limit of {MAX_MEMBER_BYTES:,} bytes")
            content = archive.extractfile(entry) if is_wanted(entry.name) else None
            yield entry.name, b"" if content is None else content.read()
        stream.read(1 << 20)  # The checksum is at the end.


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
