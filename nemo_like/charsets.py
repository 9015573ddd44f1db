"""Which encoding a text file has. chardet decides, from the part of the file that can tell."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from nemo_like.errors import InputError, first_line
from nemo_like.progress import notice

_DAMAGE = (OSError, EOFError, UnicodeError, zlib.error)
_BLOCK_BYTES, _SAMPLE_BYTES, _CONTEXT_BYTES = 1 << 16, 1 << 14, 1 << 11
# A file with fewer bytes beyond ASCII, such as the transcript of one clip, says little by itself.
_FEW_BYTES = 12
# ASCII, but for the escape that ISO-2022-JP shifts with.
_PLAIN = bytes(range(0x80)).replace(b"\x1b", b"")
# No character has these separators inside it, except after that escape.
_CELL = re.compile(rb'(?:\x1b\$[^\x1b\n]*|\x1b|[^\t\r\n,;"\x1b]+)+')
# What Windows, Excel, macOS and Unix save. With all that chardet knows, short files are misread more often.
_CANDIDATES = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le"),
    *(f"cp{page}" for page in (*range(1250, 1259), 850, 866, 874)),
    *("iso8859-1", "iso8859-2", "iso8859-5", "iso8859-7", "koi8-r", "koi8-u", "mac-roman"),
    "iso2022_jp_2",
)
_EAST_ASIAN = ("big5hkscs", "cp932", "cp949", "euc_jis_2004", "gb18030")
_announced: set[tuple[Path, str, str]] = set()


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Unpacked if it is gzipped, and always able to seek."""
    try:
        with path.open("rb") as opened:
            file: Any = opened if opened.seekable() else io.BufferedReader(io.BytesIO(opened.read()))
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except _DAMAGE as error:
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). Check that it is a whole, readable text file."
        ) from None


def _foreign(content: bytes) -> bytes:
    return content.translate(None, _PLAIN)


def _telling_start(start: bytes) -> bytes:
    """A byte-order mark, or text with two bytes or more to a letter, which cannot be cut into cells."""
    if start.startswith(codecs.BOM_UTF8):
        return codecs.BOM_UTF8
    has_zeros = start[:256].count(0) > max(2, len(start[:256]) // 16)
    return start if has_zeros or start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else b""


def _sample(stream: Any) -> bytes:
    """The cells that are not ASCII, however late they come, and then some prose that tells the language."""
    cells, context, size = [], None, 0
    with suppress(*_DAMAGE):  # Reported when the reader gets there.
        while size < _SAMPLE_BYTES and (block := bytearray(stream.read(_BLOCK_BYTES))):
            if context is None and (telling := _telling_start(bytes(block))):
                return telling
            # To the end of a character.
            while not block[-4:].isascii() and len(block) < 16 * _BLOCK_BYTES and (more := stream.read(1)):
                block += more
            if context is None:
                start = _CELL.findall(block[:_SAMPLE_BYTES])
                context = b"\n".join(cell for cell in start if b" " in cell.strip() and not _foreign(cell))
            if not block.isascii() or b"\x1b" in block:
                cells += (found := [*filter(_foreign, _CELL.findall(block))])
                size += sum(map(len, found))
    if not cells:
        return b""
    # Of a long cell, what comes well before its first foreign letter.
    cells = [cell[max(0, len(cell) - len(cell.lstrip(_PLAIN)) - 200) :] for cell in cells]
    # Control codes would make it look binary.
    return b"\n".join([*cells, (context or b"")[:_CONTEXT_BYTES], b""]).translate(None, b"\0\x1a")


def _detect(sample: bytes) -> str:
    if not sample:
        return "utf-8"
    import chardet

    # Two accented letters side by side would pass for one Chinese character.
    candidates = _CANDIDATES + _EAST_ASIAN * (len(_foreign(sample)) > 3)
    found = chardet.detect(sample, include_encodings=candidates, prefer_superset=True, compat_names=False)
    # What is not text has no encoding. Its reader says what is wrong with it.
    return found["encoding"] or "utf-8"


@lru_cache(maxsize=32)
def _detect_together(folder: Path, suffix: str, modified: int) -> str | None:
    """One verdict for the files of a folder that say too little alone."""
    pooled = b""
    for path in sorted(folder.glob(f"[!.]*{suffix}")):
        with suppress(InputError), open_bytes(path) as stream:
            sample = _sample(stream)
            if 0 < len(_foreign(sample)) < _FEW_BYTES and not _detect(sample).startswith("utf"):
                pooled += sample
        if len(pooled) > _SAMPLE_BYTES:
            break
    return _detect(pooled) if pooled else None


def _refuse_mixed(path: Path, sample: bytes) -> None:
    """One damaged byte rules UTF-8 out, and any other encoding would garble all the rest."""
    words = [word for word in sample.decode(errors="replace").split() if not word.isascii()]
    damaged = [word for word in words if "\ufffd" in word]
    if damaged and 2 * len(damaged) <= len(words):
        raise InputError(
            f"{path} is UTF-8 but for some bytes, as in {damaged[0][:40]!r}. Mend them, or leave out "
            "their rows with --encoding utf-8 (encoding in a source's settings)."
        )


def encoding_of(stream: Any, path: Path, chosen: str | None = None, *, has_peers: bool = False) -> str:
    """`chosen` wins, unless the file says that it is Unicode. `has_peers`: its folder has more like it."""
    if chosen is not None:
        telling = _telling_start(stream.peek(256)[:256])
        return _detect(telling) if telling else chosen
    sample = _sample(stream)
    stream.seek(0)
    if (encoding := _detect(sample)).startswith("utf") or sample.isascii():
        return encoding
    _refuse_mixed(path, sample)
    if has_peers and len(_foreign(sample)) < _FEW_BYTES:
        encoding = _detect_together(path.parent, path.suffix, path.parent.stat().st_mtime_ns) or encoding
    if (key := (path.parent, path.suffix if has_peers else path.name, encoding)) not in _announced:
        _announced.add(key)
        example = sample.decode(encoding, "replace").partition("\n")[0].strip()
        start = max(0, len(example) - len(example.lstrip(_PLAIN.decode())) - 20)
        notice(
            f"{path} is not Unicode, and is read as {encoding}, which gives {example[start : start + 50]!r}. "
            "If that is wrong, save it as UTF-8, or pass --encoding (encoding in a source's settings)."
        )
    return encoding
