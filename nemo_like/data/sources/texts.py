"""What the readers of a corpus's text files share."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from nemo_like.errors import InputError
from nemo_like.files import is_unicode, numbered_lines, open_text
from nemo_like.logging import notice, warn

BAD_BYTES = "it has bytes that are not text. Save the file as UTF-8, or name its encoding with --encoding."
# Enough to tell a file's kind by its column names, with no need to search it for its true encoding.
SNIFFED = "utf-8"


@lru_cache(maxsize=64)
def notice_once(message: str) -> None:
    notice(message)


@lru_cache(maxsize=64)
def warn_once(message: str) -> None:
    warn(message)


def keyed_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str, str]]:
    """The number, first word and rest of each line, as Kaldi and LibriSpeech list things."""
    with open_text(path, encoding) as file:
        for number, line in numbered_lines(file, path):
            if not is_unicode(line):
                raise InputError(f"{path} row {number}: {BAD_BYTES}")
            key, *rest = line.split(maxsplit=1) or [""]
            yield number, key, "".join(rest)
