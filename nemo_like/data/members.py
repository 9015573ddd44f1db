"""Names a stretch of bytes inside a file, such as a tar's member, as a Lhotse audio source of type `file`."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nemo_like.audio.joins import Stretch
from nemo_like.errors import InputError

_MEMBER = re.compile(r"(.+)#bytes=(\d+)\+(\d+)", re.DOTALL)


def member_source(path: Path, offset: int, size: int) -> str:
    return f"{path}#bytes={offset}+{size}"


def split_source(source: str) -> tuple[Path, tuple[int, int] | None]:
    """The file, and the offset and size of the member if `source` names one."""
    match = _MEMBER.fullmatch(source)
    return (Path(source), None) if match is None else (Path(match[1]), (int(match[2]), int(match[3])))


def file_of(source: str) -> str:
    return str(split_source(source)[0]) if "#bytes=" in source else source


def renamed(message: str, name: str) -> str:
    """The audio readers have no name for an open file."""
    return re.sub(r"^(audio held in memory|<_io\.[^<>]*>)", lambda _: name, message)


@contextmanager
def opened(source: str) -> Iterator[Path | BinaryIO]:
    """What `audio.media` reads: a plain file's path, or a member as an open file."""
    path, span = split_source(source)
    if span is None:
        yield path
        return
    try:
        file = io.FileIO(path)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Correct the path.", kind="missing_audio") from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}). Check its rights.", kind="unreadable_audio"
        ) from None
    with file, io.BufferedReader(Stretch(file, *span)) as member:
        if file.seek(0, io.SEEK_END) < sum(span):
            raise InputError(
                f"the shard {path} is cut off before this audio ends. Copy it again.", kind="cut_off_audio"
            )
        try:
            yield member
        except InputError as error:
            raise InputError(renamed(str(error), f"its audio in {path}"), error.kind) from None
