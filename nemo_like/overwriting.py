"""The one rule for what a command may replace.

An output never replaces an input, or a file in an input's folder. It replaces the same command's earlier
output if that is unchanged since, by a digest that is kept in the cache. Any other file takes `overwrite`.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path

from nemo_like.errors import InputError
from nemo_like.files import (
    PathLike,
    cache_folder,
    is_staging,
    require_writable,
    staged_file,
    staged_folder,
    staging_prefix,
    stamp,
)


def _identity(path: PathLike) -> tuple[int, int] | None:
    """The same through links, and in any spelling that the disk takes for the same."""
    try:
        status = Path(path).expanduser().stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@lru_cache(maxsize=64)
def _digest(path: Path, _stamp: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record_of(path: Path) -> Path:
    # The number is the format's version.
    return cache_folder() / "outputs-1" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _recorded(path: Path) -> list[str]:
    try:
        return _record_of(path).read_text(encoding="ascii", errors="replace").splitlines()
    except OSError:
        return []


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_staging(path)) if folder.is_dir() else []


class Outputs:
    """Writes the files and folders of one command, and refuses to replace what is not the command's own.

    Claim a path before the long work, so that a refusal comes at once, and then write it through `file` or
    `folder`. `inputs` is what the command reads. It is listed only if an output is already there.
    """

    def __init__(self, command: str, inputs: Iterable[PathLike] = (), *, overwrite: bool = False) -> None:
        self._command, self._unlisted, self._overwrite = command, inputs, overwrite
        self._staged_earlier: dict[Path, list[Path]] = {}
        self.written: list[Path] = []

    @cached_property
    def _inputs(self) -> dict[tuple[int, int], PathLike]:
        return {found: path for path in dict.fromkeys(self._unlisted) if (found := _identity(path))}

    def _entry(self, content: Path) -> str:
        return f"{_digest(content, stamp(content))} {self._command}"

    def _entries(self, path: Path) -> list[str]:
        """The digests of what this command has written at `path`, each followed by its name."""
        return [entry for entry in _recorded(path) if entry.partition(" ")[2] == self._command]

    def is_own(self, path: Path) -> bool:
        """Whether this command wrote the file, and nobody has changed it since."""
        entries = self._entries(path)
        return bool(entries) and path.is_file() and self._entry(path) in entries

    def require_no_input(self, path: Path) -> None:
        if path.exists() and _identity(path) in self._inputs:
            raise InputError(f"The output {path} is also an input, and would be lost. Choose another name.")

    def _require_replaceable(self, path: Path) -> None:
        if not path.is_file():  # Nothing, or a device or a pipe.
            return
        self.require_no_input(path)
        if not path.stat().st_size or self.is_own(path):
            return
        for parent in (*Path(os.path.normpath(path.absolute())).parents, *path.resolve().parents):
            if (found := _identity(parent)) in self._inputs:
                raise InputError(
                    f"The output {path} belongs to the input {self._inputs[found]}, and would be lost. "
                    "Choose another place, or move that file away."
                )
        if not self._overwrite:
            raise InputError(
                f"{path} is not an unchanged output of `{self._command}`, and would be lost. "
                "Choose another name, or replace it with --overwrite (overwrite=True in Python)."
            )

    def claim_file(self, output: PathLike) -> Path:
        """The path of `output`, once it is known that the command may write it."""
        path = Path(output).expanduser()
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Give the name of a file.")
        require_writable(path)
        self._require_replaceable(path)
        return path

    def claim_folder(self, output: PathLike) -> Path:
        """For files that make a whole, such as a model. A folder of other files takes `overwrite`."""
        folder = Path(output).expanduser()
        if folder.is_file():
            raise InputError(f"The output {folder} is a file. Give a folder.")
        require_writable(folder)
        self.require_no_input(folder)
        if not self._overwrite:
            earlier = [path for path in _contents(folder) if self._entries(path)]
            if _contents(folder) and not earlier:
                raise InputError(
                    f"{folder} is not empty. Give a new or empty folder, or write among its files with "
                    "--overwrite (overwrite=True in Python)."
                )
            for path in earlier:
                self._require_replaceable(path)
        return folder

    def _record(self, path: Path, content: Path) -> None:
        """Before the file is moved into place. The last entry stays, in case a kill comes between."""
        entries = [*_recorded(path)[-1:], self._entry(content)]
        with suppress(OSError):  # The next run then asks for --overwrite.
            _record_of(path).parent.mkdir(parents=True, exist_ok=True)
            _record_of(path).write_text("\n".join(entries), encoding="ascii")
        self.written.append(path)

    def _clear_up(self, path: Path) -> None:
        """Removes what a killed command left half written for `path`."""
        path = path.resolve()
        if path.parent not in self._staged_earlier:
            self._staged_earlier[path.parent] = [*filter(is_staging, path.parent.glob(".*"))]
        beside = (p for p in self._staged_earlier[path.parent] if p.name.startswith(staging_prefix(path)))
        for left in (*beside, *filter(is_staging, path.glob(".*/"))):
            with suppress(OSError):
                shutil.rmtree(left) if left.is_dir() else left.unlink()

    @contextmanager
    def file(self, path: Path) -> Iterator[Path]:
        """Yields a path to write, which then replaces `path`."""
        self._clear_up(path)
        with staged_file(path) as staging:
            yield staging
            if staging != path:
                self._require_replaceable(path)  # It may have changed while the command worked.
                self._record(path, staging)

    def write_lines(self, path: Path, lines: Iterable[str]) -> None:
        with self.file(path) as staging, staging.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)

    @contextmanager
    def folder(self, folder: Path) -> Iterator[Path]:
        """Yields a folder to fill. Its files take the place of all the command's earlier ones in `folder`."""
        self._clear_up(folder)
        with staged_folder(folder) as staging:
            yield staging
            files = {folder / file.name: file for file in _contents(staging)}
            outdated = [path for path in _contents(folder) if path not in files and self.is_own(path)]
            for path in (*files, *outdated):
                self.claim_file(path)
            for path, content in files.items():
                self._record(path, content)
        for path in outdated:
            path.unlink()
