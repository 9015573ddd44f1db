"""Reading text as people save it, and writing files that appear whole or not at all."""

import codecs
import gzip
import io
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from nemo_like.errors import InputError, first_line
from nemo_like.logging import notice

PathLike = str | os.PathLike[str]

MAX_TEXT_CHARS = 16_000_000
NOT_UNICODE = "the text is not valid UTF-8 or UTF-16. Save the file as UTF-8."
_SURROGATE = re.compile("[\ud800-\udfff]")
_DAMAGE = (OSError, EOFError, zlib.error)
_SAMPLE_BYTES = 1 << 14
# ASCII, but for the zeros of UTF-16 and the escape of ISO-2022.
_PLAIN = bytes(range(1, 0x80)).replace(b"\x1b", b"")
# What Windows, Excel, macOS and Unix save. With all that chardet knows, short files are misread more often.
_COMMON_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le"),
    *("cp1250", "cp1252", "cp1254", "iso8859-1", "iso8859-2", "mac-roman", "iso2022_jp_2"),
)
_ENCODINGS = (
    *_COMMON_ENCODINGS,
    *(f"cp{page}" for page in (1251, 1253, 1255, 1256, 1257, 1258, 850, 866, 874, 932, 949)),
    *("iso8859-5", "iso8859-7", "koi8-r", "koi8-u"),
    *("big5hkscs", "euc_jis_2004", "gb18030"),
)
_announced: set[tuple[Path, str, str]] = set()


# Reading


def is_unicode(text: str) -> bool:
    """False if `open_text` met bytes in it that its encoding does not have."""
    return text.isascii() or _SURROGATE.search(text) is None


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Unpacked if it is gzipped, and always able to seek."""
    try:
        with path.open("rb") as opened:
            file: Any = opened if opened.seekable() else io.BufferedReader(io.BytesIO(opened.read()))
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (*_DAMAGE, UnicodeError) as error:
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). Check that it is a whole, readable text file."
        ) from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """In `encoding`, or else the detected one, with any line ending. Bad bytes fail `is_unicode`."""
    with open_bytes(path) as stream:
        if encoding is None:
            encoding = _detect(sample := _foreign_text(stream))
            if not encoding.startswith("utf"):
                _refuse_damaged_utf8(path, sample)
                _announce_code_page(path, encoding, sample)
        elif (own := _detect(stream.peek(256)[:256])).startswith(("utf-8-sig", "utf-16", "utf-32")):
            encoding = own  # One that is named may be meant for a whole folder.
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _foreign_bytes(data: bytes) -> bytes:
    return data.translate(None, _PLAIN)


def _foreign_text(stream: Any) -> bytes:
    """The lines and quoted strings that are not plain ASCII, however late they come. The rest misleads."""
    sample = b""
    with suppress(*_DAMAGE):  # Reported when the reader gets there.
        while len(sample) < _SAMPLE_BYTES and (block := stream.read(1 << 16) + stream.readline(1 << 12)):
            if _foreign_bytes(block):
                pieces = re.findall(rb'[^\r\n"]+[\r\n"]*', block)
                sample += b"".join(piece for piece in pieces if _foreign_bytes(piece))
    stream.seek(0)
    return sample


def _detect(sample: bytes) -> str:
    if not (foreign := _foreign_bytes(sample)):
        return "utf-8"
    import chardet  # Slow to load, and most files have no need of it.

    # chardet would take the two accents of "Grüß dich" for a Chinese character.
    known = _ENCODINGS if len(foreign) > 3 else _COMMON_ENCODINGS
    found = chardet.detect(sample, include_encodings=known, prefer_superset=True, compat_names=False)
    return found["encoding"] or "utf-8"  # What is not text has none. Its reader says what is wrong with it.


def _foreign_words(sample: bytes, encoding: str) -> list[str]:
    return [word for word in sample.decode(encoding, "replace").split() if not word.isascii()]


def _refuse_damaged_utf8(path: Path, sample: bytes) -> None:
    """A few bad bytes make it look like a code page, which would garble all the rest."""
    words = _foreign_words(sample, "utf-8")
    damaged = [word for word in words if "\ufffd" in word]
    if damaged and (sample.startswith(codecs.BOM_UTF8) or 2 * len(damaged) <= len(words)):
        raise InputError(
            f"{path} is UTF-8 but for some bytes, as in {damaged[0][:40]!r}. Mend them, or leave out "
            "their rows with --encoding utf-8 (encoding in a source's settings)."
        )


def _announce_code_page(path: Path, encoding: str, sample: bytes) -> None:
    """A code page is only a guess, so the user is shown what it gives, once for a folder."""
    if (key := (path.parent, path.suffix, encoding)) not in _announced:
        _announced.add(key)
        example = " ".join(_foreign_words(sample, encoding)[:5])[:60]
        notice(
            f"{path} is not Unicode, and is read as {encoding}, which gives {example!r}. "
            "If that is wrong, save it as UTF-8, or pass --encoding (encoding in a source's settings)."
        )


def numbered_lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers from 1."""
    for number, line in enumerate(bounded_lines(file, path), start=1):
        # Files that were joined keep each part's byte-order mark, and old editors end one with Ctrl-Z.
        if stripped := line.strip().strip("\ufeff\x1a"):
            yield number, stripped


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """The lines, but a file with no line breaks is refused before it fills the memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARS + 1), ""), start=1):
        if len(line) > MAX_TEXT_CHARS:
            raise InputError(
                f"{path} row {number} is over {MAX_TEXT_CHARS:,} characters long. Put one row on a line."
            )
        yield line


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        text = file.read(MAX_TEXT_CHARS + 1)
    if len(text) > MAX_TEXT_CHARS:
        raise InputError(f"{path} has over {MAX_TEXT_CHARS:,} characters. Check that it is the right file.")
    if not is_unicode(text):
        raise InputError(f"{path}: {NOT_UNICODE}")
    return text


def text_or_file(text: str) -> str | Path:
    """A name that looks like a file's counts as one even if it is missing, so that the mistake is told."""
    is_name = "," not in text and text.lower().endswith((".txt", ".csv", ".tsv"))
    # os.path.isfile, unlike Path's, does not raise on a text that is too long to be a name.
    return Path(text) if is_name or os.path.isfile(text) else text  # noqa: PTH113


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, "utf-8"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Restore it from a good copy.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it from a good copy.")
    return content


def require_version(stored: Mapping[str, Any], newest: int, path: Path) -> None:
    """Refuses a stored file that a later release wrote."""
    version = stored.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so it is damaged. Restore it from a good copy.")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade nemo_like."
        )


def cache_folder() -> Path:
    """For what can be worked out again. It is never inside a corpus, which may be read-only."""
    if chosen := os.environ.get("NEMO_LIKE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nemo_like"


def stamp(path: PathLike) -> tuple[int, int, int] | None:
    """A value that changes when the file does, even if a copy keeps its date. None if there is no file."""
    try:
        status = os.stat(path)  # noqa: PTH116  # A Path would take several times as long to make.
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


# Writing


class WriteError(InputError, OSError):
    """A file could not be written, as when the disk is full. The message names the file."""


def require_writable(path: Path) -> None:
    """Fails before the long work whose result would have nowhere to go."""
    if path.exists() and not path.is_file() and os.access(path, os.W_OK):
        return  # A folder, a device or a pipe is written in place.
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK) or path.is_dir():
        raise InputError(
            f"{path} cannot be written: it, or {folder}, is not a writable folder. Choose another path."
        )


def _write_failure(error: BaseException | None) -> str | None:
    """What the system said. torch and the libraries in Rust each wrap that in an error of their own."""
    if error is None or isinstance(error, InputError | BrokenPipeError):
        return None
    if isinstance(error, OSError):
        return error.strerror or first_line(error)
    if number := re.search(r"\(os error (\d+)\)", str(error)):
        return os.strerror(int(number[1]))
    return _write_failure(error.__context__)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in the error of a write that fails."""
    try:
        yield
    except Exception as error:
        # A file in a staged folder is told of under that folder's real name.
        if (cause := _write_failure(error)) is None or any(map(is_staging, path.parents)):
            raise
        raise WriteError(
            f"{path} could not be written ({cause}). Free some space or check its rights, "
            "and repeat the command."
        ) from error


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def staging_prefix(path: Path) -> str:
    """How the temporary names for `path` begin, so that what a killed command left can be found."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}"


def _staging_name(path: Path) -> str:
    return f"{staging_prefix(path)}{uuid.uuid4().hex[:8]}.partial"


def is_staging(path: Path) -> bool:
    """Whether it is a file or folder of ours that is being written, or was when a kill came."""
    return re.fullmatch(r"\.[0-9a-f]{12,16}\.partial", path.name) is not None


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `path`. It lies beside it, so the rename is atomic."""
    with writing(path):
        if path.exists() and not path.is_file():
            yield path  # A device or a pipe, such as /dev/null, must not be replaced.
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = path.with_name(_staging_name(path))
        try:
            yield staging
            _sync(staging)
            staging.replace(path)
        finally:
            staging.unlink(missing_ok=True)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill. If `folder` exists, only the files of the same names are replaced."""
    existed = folder.is_dir()
    staging = (folder if existed else folder.parent) / _staging_name(folder)
    try:
        with writing(folder):
            staging.mkdir(parents=True)
            yield staging
            files = sorted(staging.iterdir())
            for file in files:
                # safetensors writes files that only their owner can read, whatever the umask.
                file.chmod(staging.stat().st_mode & 0o666)
                _sync(file)
            if existed:
                for file in files:
                    file.replace(folder / file.name)
            else:
                staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def to_json(content: object, *, indent: int | None = None) -> str:
    """JSON that keeps every script readable, and escapes what a terminal or a line splitter acts on."""
    text = json.dumps(content, ensure_ascii=False, indent=indent)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with staged_file(path) as staging, staging.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, content: object) -> None:
    write_lines(path, [to_json(content, indent=2)])
