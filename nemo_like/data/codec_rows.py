"""Rows that hold `audio_tokens`, a matrix of a neural codec's codes, in place of audio.

Such a row becomes an ordinary cut, whose recording is decoded only when it is loaded.
"""

import io
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from lhotse import AudioSource, Recording

from nemo_like.audio.codecs import Codec, decode, find_codec
from nemo_like.errors import InputError
from nemo_like.logging import warn

TOKENS_FIELD = "audio_tokens"
# The codes travel inside the cut: this line, the codec's name as a line of JSON, and an .npy array.
_MAGIC = b"nemo_like audio tokens 1\n"
_REMEDY = "Give a list of equally long lists of whole numbers."


@dataclass(frozen=True)
class TokenLayout:
    """Which axis of a matrix is time: 0 has a list for each frame, and 1 a list for each codebook."""

    time_axis: int
    num_frames: int
    num_codebooks: int
    reason: str
    is_guess: bool = False

    def __str__(self) -> str:
        sizes = [f"{self.num_frames} frames", f"{self.num_codebooks} codebooks"]
        shape = " × ".join(reversed(sizes) if self.time_axis else sizes)
        return f"{shape}: time is the {'second' if self.time_axis else 'first'} axis, {self.reason}"


def has_tokens(fields: Mapping[str, Any]) -> bool:
    return _given(fields, TOKENS_FIELD) is not None


def token_recording(fields: Mapping[str, Any], codec: str | None, recording_id: str) -> Recording:
    """A recording that holds the row's codes. Nothing is decoded until its audio is loaded."""
    found, codes, layout = read_codes(fields, codec)
    if layout.is_guess:
        _warn_of_guess(layout)
    packed = io.BytesIO()
    packed.write(_MAGIC + json.dumps(found.name).encode() + b"\n")
    np.save(packed, codes)
    source = AudioSource(type="memory", channels=[0], source=packed.getvalue())
    num_samples = found.num_samples(layout.num_frames)
    return Recording(recording_id, [source], found.sample_rate, num_samples, num_samples / found.sample_rate)


def is_token_audio(file: BinaryIO) -> bool:
    """Whether the file holds what `token_recording` packed. It is left at its start."""
    file.seek(0)
    head = file.read(len(_MAGIC))
    file.seek(0)
    return head == _MAGIC


def read_token_audio(file: BinaryIO, offset: float, duration: float | None) -> tuple[np.ndarray, int]:
    """Decodes a stretch of such a file. Gives float32 samples (1, time), and their rate."""
    file.seek(len(_MAGIC))
    codec = find_codec(json.loads(file.readline()))
    start = round(offset * codec.sample_rate)
    end = None if duration is None else start + round(duration * codec.sample_rate)
    return decode(codec, np.load(file), start, end)[None], codec.sample_rate


def read_codes(fields: Mapping[str, Any], codec_name: str | None) -> tuple[Codec, np.ndarray, TokenLayout]:
    """The codec, the checked codes (codebooks, frames), and how the row had them."""
    matrix = token_matrix(fields)
    if codec_name is None:
        raise InputError(
            f"it holds {TOKENS_FIELD}, and no codec is named. Give the model that made them with --codec "
            "(data.codec in training), such as kyutai/mimi."
        )
    codec = find_codec(codec_name)
    layout = find_token_layout(fields, matrix.shape, codec)
    if (outside := matrix[(matrix < 0) | (matrix >= codec.codebook_size)]).size:
        raise InputError(
            f"its {TOKENS_FIELD} holds the code {outside[0]:.0f}, and this codec's are 0 to "
            f"{codec.codebook_size - 1}. Remove any padding or offsets, or name the codec that made it."
        )
    codes = matrix.astype(np.min_scalar_type(codec.codebook_size - 1))
    return codec, codes if layout.time_axis else codes.T, layout


def token_matrix(fields: Mapping[str, Any]) -> np.ndarray:
    """The row's matrix, the way round that it was written."""
    value = _given(fields, TOKENS_FIELD)
    if isinstance(value, str):  # A table's cell.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"its {TOKENS_FIELD} is text that is not JSON. {_REMEDY}") from None
    try:
        # Arrow gives an array of arrays.
        matrix = np.array(value.tolist() if isinstance(value, np.ndarray) else value)
    except ValueError:
        raise InputError(f"its {TOKENS_FIELD} is ragged: the lists differ in length. {_REMEDY}") from None
    if not matrix.size:
        raise InputError(f"its {TOKENS_FIELD} is empty. Encode the audio again, or remove the row.")
    while matrix.ndim > 2 and len(matrix) == 1:  # An encoder's batch of one.
        matrix = matrix[0]
    if matrix.ndim != 2:
        raise InputError(f"its {TOKENS_FIELD} has the shape {matrix.shape}, which is no matrix. {_REMEDY}")
    if matrix.dtype.kind not in "iuf" or not (np.isfinite(matrix) & (matrix == matrix.round())).all():
        raise InputError(f"its {TOKENS_FIELD} holds something other than codes. {_REMEDY}")
    return matrix


def find_token_layout(fields: Mapping[str, Any], shape: tuple[int, ...], codec: Codec) -> TokenLayout:
    """Tells which axis is time: by what must hold, then by what is usual, and else by a guess."""

    def chosen(axis: int, reason: str, is_guess: bool = False) -> TokenLayout:
        return TokenLayout(axis, shape[axis], shape[1 - axis], reason, is_guess)

    facts = list(_facts(fields, shape, codec))
    if not set.intersection(*(axes for _, axes in facts)):
        against = [fact for fact, axes in facts if not axes] or [f for f, axes in facts if len(axes) == 1]
        raise InputError(
            f"its {TOKENS_FIELD} is {shape[0]} × {shape[1]}, but {' and '.join(against)}. "
            "Correct the row, or name the codec that made it."
        )
    for reason, axes in [*facts, *_hints(fields, shape, codec)]:
        if len(axes) == 1:
            return chosen(min(axes), f"because {reason}")
    if shape[0] == shape[1]:
        return chosen(
            codec.own_time_axis, "a guess from the codec's own order. Set time_axis to 0 or 1", True
        )
    return chosen(int(shape[1] > shape[0]), "a guess from its being longer. Set num_frames", True)


def _facts(fields: Mapping[str, Any], shape: tuple[int, ...], codec: Codec) -> Iterator[tuple[str, set[int]]]:
    """What must hold, and the time axes for which it does."""
    sizes = {"time_axis": (0, 1), "num_frames": shape, "num_quantizers": shape[::-1]}
    for name, by_axis in (sizes | {"num_codebooks": shape[::-1]}).items():
        if (value := _number(fields, name)) is not None:
            yield f"{name} is {value:g}", {axis for axis in (0, 1) if by_axis[axis] == value}
    possible = codec.possible_codebooks
    count = f"{possible[0]} to {possible[-1]}" if len(possible) > 1 else possible[0]
    yield f"the codec takes {count} codebooks", {axis for axis in (0, 1) if shape[1 - axis] in possible}


def _hints(fields: Mapping[str, Any], shape: tuple[int, ...], codec: Codec) -> Iterator[tuple[str, set[int]]]:
    """What is likely to hold, and the time axes for which it does."""
    if (seconds := _number(fields, "duration")) and not _given(fields, "offset"):
        fits = {axis for axis in (0, 1) if math.isclose(shape[axis], seconds * codec.frame_rate, abs_tol=1.5)}
        yield f"duration is {seconds:g} s", fits
    usual = {axis for axis in (0, 1) if shape[1 - axis] in codec.usual_codebooks}
    yield f"the codec is usually run with {shape[1 - min(usual, default=0)]} codebooks", usual


def _given(fields: Mapping[str, Any], name: str) -> Any:
    value = next((value for key, value in fields.items() if str(key).strip().lower() == name), None)
    return None if isinstance(value, str) and not value.strip() else value


def _number(fields: Mapping[str, Any], name: str) -> float | None:
    try:
        return None if (value := _given(fields, name)) is None else float(value)
    except (TypeError, ValueError, OverflowError):
        if name == "duration":
            return None  # The manifest's reader knows more spellings, and reports the rest.
        raise InputError(f"its {name} is {str(value)[:40]!r}. Give a whole number.") from None


@cache
def _warn_of_guess(layout: TokenLayout) -> None:
    warn(f"some {TOKENS_FIELD} are read as {layout} on those rows to be sure.")
