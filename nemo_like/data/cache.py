"""Folders in the cache for what is worked out from a corpus, built once and shared by every run and rank."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from nemo_like.files import cache_folder, staged_folder
from nemo_like.logging import warn

# Raise it when the layout changes, or how a row is read, screened or tokenised.
FORMAT_VERSION = 2
_DAYS_KEPT = 30


def cached_folder(
    key: object | None, build: Callable[[Path], None], is_current: Callable[[Path], bool] = lambda _: True
) -> Path:
    """The folder that `build` filled for this `key`, now or earlier, unless it fails `is_current`.

    With no key, the folder is a new one that lasts as long as the process.
    """
    if key is None:
        folder = Path(tempfile.mkdtemp(prefix="nemo_like"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        build(folder)
        return folder
    home, name = _home(), digest_of([FORMAT_VERSION, key])
    # Checking a folder is slow, so the ranks do that side by side, and take turns only to build.
    seen = set(home.glob(f"{name}-*"))
    if (found := find_cached(key, is_current)) is not None:
        return found
    with _one_builder(home / f"{name}.lock"):
        if new := sorted(set(home.glob(f"{name}-*")) - seen):
            return new[0]
        _remove_unused(home)
        folder = home / f"{name}-{uuid.uuid4().hex[:8]}"
        with staged_folder(folder) as staging:
            build(staging)
        return folder


def find_cached(key: object, is_current: Callable[[Path], bool] = lambda _: True) -> Path | None:
    """The folder that was filled for this `key`, if there is one that passes `is_current`."""
    # An outdated one is left in place, since a run may be reading it.
    for folder in sorted(_home().glob(f"{digest_of([FORMAT_VERSION, key])}-*")):
        with suppress(OSError, ValueError):
            if is_current(folder):
                with suppress(OSError):
                    os.utime(folder)
                return folder
    return None


def digest_of(content: object) -> str:
    """A short digest of plain values."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def _home() -> Path:
    folder = cache_folder() / "index"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else _temporary_home(folder)


@cache
def _temporary_home(wanted: Path) -> Path:
    warn(f"{wanted} cannot be written, so the data is indexed again each time. Set NEMO_LIKE_CACHE.")
    folder = Path(tempfile.mkdtemp(prefix="nemo_like"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def _one_builder(path: Path) -> Iterator[None]:
    """Ranks wait for the one that builds. Where there are no locks each builds its own, which is safe."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path))
        yield


def _remove_unused(home: Path) -> None:
    for path in home.iterdir():
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _DAYS_KEPT * 86_400:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
