"""Finds the files that a source names: as Windows or macOS writes them, in folders, and by shard pattern."""

import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from nemo_like.audio.io import MEDIA_SUFFIXES
from nemo_like.data.cuts import composed, file_of
from nemo_like.errors import InputError
from nemo_like.files import stamp

_MAX_SHARDS = 1_000_000
# Common Voice and LJSpeech name their files without these folders.
AUDIO_FOLDERS = ("clips", "wavs", "audio", "audios")
_MAX_PATH_CHARS = 1_000
# NeMo takes _OP_ and _CL_, and any brackets, since shells and Hydra act on braces.
_RANGE = re.compile(r"(?:\{|_OP_|[(\[<])(\d{1,12})\.\.(\d{1,12})(?:\}|_CL_|[)\]>])")


def exists(path: str | Path) -> bool:
    # Unlike Path's, this does not raise on a name that is too long or holds a NUL.
    return os.path.exists(path)  # noqa: PTH110


def _in_stored_form(path: Path) -> Path:
    """With each name in the Unicode form that it has on disk."""
    if str(path).isascii() or exists(path) or path.parent == path:
        return path
    parent = _in_stored_form(path.parent)
    names = (path.name, *(unicodedata.normalize(form, path.name) for form in ("NFC", "NFD")))
    return next((parent / name for name in names if exists(parent / name)), parent / path.name)


def _num_missing(path: Path) -> int:
    """How many of the folders above it do not exist."""
    return next((count for count, folder in enumerate(path.parents) if exists(folder)), len(path.parts))


def find_file(written: str, folders: Sequence[Path]) -> str:
    """The first place that has the file, or else the likeliest, for the error to name."""
    spellings = dict.fromkeys([written.strip().replace("\\", "/"), written])
    if len(spellings) == len(folders) == 1 and written.isascii():
        return str(folders[0] / os.path.expanduser(written))  # noqa: PTH111
    places = [folder / os.path.expanduser(name) for folder in folders for name in reversed(spellings)]  # noqa: PTH111
    stored = map(_in_stored_form, places if len(written) < _MAX_PATH_CHARS else ())
    found = next((path for path in chain(places, stored) if exists(file_of(str(path)))), None)
    return str(found or min(places[len(spellings) - 1 :: len(spellings)], key=_num_missing))


def audio_folders(written: Iterable[object], bases: Sequence[Path]) -> list[Path]:
    """`bases`, and the first folder of each of these relative paths below each of them."""
    paths = (Path(name.replace("\\", "/")) for name in written if isinstance(name, str))
    tops = sorted({path.parts[0] for path in paths if len(path.parts) > 1 and not path.is_absolute()})
    return [*bases, *(base / top for base in bases for top in tops)]


def audio_names(folder: Path) -> list[str] | None:
    """The names in a folder that could be a row's audio. Other files come and go beside a manifest."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (OSError, ValueError):
        return None
    suffixes = ("",) if folder.name in AUDIO_FOLDERS else tuple(MEDIA_SUFFIXES)
    return sorted(name for name in names if name.lower().endswith(suffixes))


def recipe_folders(folder: Path) -> list[Path]:
    """Lhotse and Kaldi write paths as seen from where their recipe ran, which is usually above its output."""
    return [folder, Path.cwd(), *folder.parents]


def file_named(folder: Path, *names: str) -> Path | None:
    """The first of these files in `folder`, in lower case or as people capitalise it."""
    for name in names:
        stem, dot, suffix = name.partition(".")
        for spelling in (name, name.capitalize(), name.upper(), stem + dot + suffix.upper()):
            if os.path.isfile(folder / spelling):  # noqa: PTH113
                return folder / spelling
    return None


def is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def media_named_like(path: Path) -> Path | None:
    """The recording beside a file that has the same name, such as talk.wav for talk.csv."""
    stem = composed(path.stem).casefold()
    found = (other for other in path.parent.iterdir() if composed(other.stem).casefold() == stem)
    return min(filter(is_media, found), default=None)


def walk(folder: Path) -> Iterator[Path]:
    """The files in it and below it. Hidden names are passed over: macOS leaves `._a.wav` beside `a.wav`."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror}). Check its rights.")

    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # Links can lead to a folder twice, or in a circle.
        if (real := Path(parent).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def member_folders(folder: Path, is_member: Callable[[Path], object]) -> list[Path]:
    """The subfolders that make up one data set. Empty, if reading them would pass over audio elsewhere."""
    members = sorted(path for path in folder.glob("[!.]*/") if is_member(path))
    others = set(folder.glob("[!.]*")) - set(members) if members else ()
    files = (file for other in others for file in (walk(other) if other.is_dir() else [other]))
    return [] if any(map(is_media, files)) else members


def natural_order(path: Path) -> list[str | int]:
    """So that audio_10.tar comes after audio_9.tar."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _is_pattern(path: Path) -> bool:
    return (bool(_RANGE.search(str(path))) or "*" in str(path)) and not exists(path)


def expand(path: Path, *, must_exist: bool = False) -> list[Path]:
    """The files that a range such as {0..7} or a * stands for. Any other path stands for itself."""
    if not _is_pattern(path):
        if must_exist and not exists(path):
            raise InputError(f"{path} does not exist. Check the path.")
        return [path]
    names = [str(path)]
    while match := _RANGE.search(names[0]):
        first, last = int(match[1]), int(match[2])
        if not 0 < (last - first + 1) * len(names) <= _MAX_SHARDS:
            raise InputError(f"{path} must stand for 1 to {_MAX_SHARDS:,} shards. Correct its range.")
        width = len(match[1]) if match[1].startswith("0") else 0
        numbers = [f"{number:0{width}}" for number in range(first, last + 1)]
        names = [_RANGE.sub(number, name, count=1) for name in names for number in numbers]
    found = []
    for name in names:
        matches = glob.glob("*".join(map(glob.escape, name.split("*")))) if "*" in name else [name]  # noqa: PTH207
        if not matches or not exists(matches[0]):
            what = f"No file matches {name}" if "*" in name else f"The shard {name} does not exist"
            raise InputError(f"{what}. Restore it, or correct the pattern {path.name}.")
        found += sorted(map(Path, matches), key=natural_order)
    return found


def stamps(paths: Iterable[Path]) -> Iterator[tuple[str, object]]:
    return ((str(path.absolute()), stamp(path)) for path in paths)
