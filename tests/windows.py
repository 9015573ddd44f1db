"""Refuses, as Windows does, to replace or delete a file that this process has mapped or open."""

import os
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

_refusals = []


def _in_use():
    with Path("/proc/self/maps").open(errors="surrogateescape") as lines:
        paths = {line[line.find("/") :].rstrip("\n") for line in lines}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if not descriptor.is_dir():
                paths.add(str(descriptor.readlink()))
    return paths


def _refuse(event, arguments):
    if not _refusals or event not in ("os.rename", "os.remove", "shutil.rmtree"):
        return
    # filelock closes its file first on Windows, and a nameless temporary file is made in another way there.
    callers = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if event == "os.remove" and (callers[0] == "tempfile" or any("filelock." in name for name in callers)):
        return
    in_use = _in_use()
    for path in map(os.path.realpath, arguments[: 2 if event == "os.rename" else 1]):
        for used in in_use:
            if f"{used}/".startswith(f"{os.fsdecode(path)}/"):
                _refusals[-1].append(f"{event}: {used}")
                raise PermissionError(13, "The file is being used", used)


sys.addaudithook(_refuse)


@contextmanager
def files_as_on_windows():
    """Yields the list of refusals, since a caller may swallow the error."""
    _refusals.append([])
    try:
        yield _refusals[-1]
    finally:
        _refusals.pop()
