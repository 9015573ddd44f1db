"""Audio that comes from a shell command. One that only decodes a file is read in its place."""

import hashlib
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_like.data.sources.paths import exists, find_file, stamps
from nemo_like.errors import InputError
from nemo_like.files import cache_folder, staged_file

_MAX_SECONDS = 600
_MAX_PARSED_CHARS = 10_000
# Whole command lines, with FILE for the one input. Rates, depths and a mix-down are what loading does anyway.
_SOX_OUTPUT = r"(-[rbet] ?\S+|--(rate|bits|encoding|type)[ =]\S+|-c ?[12]|--channels[ =][12])"
_FFMPEG_QUIET = r"(-(loglevel|v) \S+|-nostdin|-hide_banner|-y)"
_DECODERS = [
    re.compile(pattern)
    for pattern in (
        r"flac(?=.* (-[cs]*d[cs]*|--decode)\b)( (-[cds]+|--(decode|stdout|silent|totally-silent)|FILE))+",
        rf"sox( (-[qDRG]|-V\d?|-t ?(wav|flac|mp3|sph|ogg|opus)))* FILE( {_SOX_OUTPUT})+ -"
        r"( remix (?P<channel>[1-9]))?( (rate( -[qlmhv])? \d+k?|channels 1))*",
        r"sph2pipe( (-f (wav|rif|sph)|-p|-c (?P<channel>[12])|FILE))+",
        rf"ffmpeg( {_FFMPEG_QUIET})* -i FILE( ({_FFMPEG_QUIET}|-vn|-f wav|-ar \d+|-ac 1|-acodec pcm_s16le))+"
        r" (-|pipe:1?)",
        r"cat FILE",
    )
]
# Segments of one recording are resolved side by side, and should not each run its command.
_LOCKS = [threading.Lock() for _ in range(64)]


def _new_locks() -> None:
    _LOCKS[:] = [threading.Lock() for _ in _LOCKS]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_locks)


@dataclass(frozen=True)
class Decoded:
    path: str
    # From 0. None is all of them.
    channel: int | None = None


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command) if len(command) < _MAX_PARSED_CHARS else []
    except ValueError:
        return []


def decoded_file(command: str, folders: Sequence[Path]) -> Decoded | None:
    """The file that `command` decodes, if it does no more than that."""
    words = _words(command)
    # What a shell would act on. Single quotes keep all of it as text, and double quotes most.
    outside = re.sub(r"""'[^']*'|"[^"$`]*"|\\.""", "", command)
    if not words or len(words) > 32 or re.search(r"[|&;<>()$`*?]", outside):
        return None
    program = Path(words[0]).name
    for index, word in enumerate(words[1:], start=1):
        line = " ".join([program, *words[1:index], "FILE", *words[index + 1 :]])
        for decoder in _DECODERS if not word.startswith("-") else ():
            if (match := decoder.fullmatch(line)) and line.count("FILE") == 1:
                channel = match.groupdict().get("channel")
                return Decoded(find_file(word, folders), None if channel is None else int(channel) - 1)
    return None


def _run(command: str) -> bytes:
    try:
        done = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"its command ran for over {_MAX_SECONDS} s. Save its output as a file.", kind="command"
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(f"its command could not be started ({error}). Correct it.", kind="command") from None
    if done.returncode or not done.stdout:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise InputError(
            f"its command gave no audio (exit code {done.returncode}: {said}). "
            "Check that its programs are installed, and that its paths hold from the working folder.",
            kind="command",
        )
    return done.stdout


def command_audio(command: str, *, is_allowed: bool) -> str | bytes:
    """Its output: as a file in the cache, so that it runs once, or as bytes if that cannot be written."""
    if not is_allowed:
        raise InputError(
            f"its audio comes from a command ({' '.join(command.split())[:80]}), and nemo_like neither runs "
            "nor fetches what data names. If you trust it, pass --allow-commands (allow_commands in a "
            "source's settings).",
            kind="command",
        )
    # It runs again if a file that it reads has changed.
    words = _words(re.sub(r""">+\s*('[^']*'|"[^"]*"|\S+)""", "", command))
    inputs = list(stamps(Path(word) for word in words if exists(word) and Path(word).is_file()))
    key = hashlib.sha256(repr((command, Path.cwd(), inputs)).encode()).hexdigest()[:32]
    path = cache_folder().absolute() / "commands-1" / f"{key}.audio"
    with _LOCKS[int(key, 16) % len(_LOCKS)]:
        if not exists(path):
            audio = _run(command)
            try:
                with staged_file(path) as staging:
                    staging.write_bytes(audio)
            except OSError:
                return audio
    return str(path)
