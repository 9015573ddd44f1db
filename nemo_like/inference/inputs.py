"""From what the caller names (files, data sets, samples or standard input) to the clips that are decoded."""

import dataclasses
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from lhotse import AudioSource, CutSet
from lhotse.cut import Cut
from lhotse.cut.data import DataCut

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.channels import watched_mix
from nemo_like.audio.containers import sound_delay
from nemo_like.audio.io import OnDamage, read_blocks
from nemo_like.audio.samples import Downmix, channels_of, model_blocks, require_rate, to_model_audio
from nemo_like.data.codec_rows import is_token_audio
from nemo_like.data.cuts import Row, audio_sources, file_of, member_source, slots_of, split_source
from nemo_like.data.loading import audio_blocks, load_audio, open_audio
from nemo_like.data.sources import Data, iter_rows, open_source, parse_source, read_media
from nemo_like.data.sources.nemo_config import NemoConfig
from nemo_like.data.sources.segments import SHORTFALL_FIELD
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.inference.options import EACH, DecodeOptions
from nemo_like.logging import Progress, warn
from nemo_like.text.prompt import Slots

Audio = PathLike | np.ndarray | torch.Tensor | tuple[Any, int]

_STANDARD_INPUT = "-"
_STANDARD_INPUT_NAME = "standard input"
# Audio that a source gives as bytes, such as Parquet's, goes to a temporary file once there is this much.
_MAX_BYTES_HELD = 128 << 20
_HELD_AUDIO_NAME = "nemo_like-held-audio"
_SAVE_THE_PIPE = "A pipe's channels cannot be streamed apart: leave out --stream, or give a file."


@dataclasses.dataclass(frozen=True)
class Clip:
    """One input to transcribe. Its audio is loaded only when its batch is near, to bound a job's memory."""

    # Names it in messages.
    where: str
    # 0 for a pipe, which has no known length and can be read only once.
    duration: float
    load: Callable[[], np.ndarray]
    slots: Slots
    # Gives the audio in blocks, in place of `load`, so that a long recording is never whole in memory.
    blocks: Callable[[OnDamage, Downmix], Iterable[np.ndarray]] | None = None
    # Where the clip starts in its file, in seconds.
    offset: float = 0.0
    speaker: str | None = None

    def read(self, on_damage: OnDamage, downmix: Downmix = model_blocks) -> Iterable[np.ndarray]:
        """Consecutive blocks (samples,) at 16 kHz."""
        return [self.load()] if self.blocks is None else self.blocks(on_damage, downmix)


def as_clip(audio: Audio, sample_rate: int | None, options: DecodeOptions, slots: Slots, where: str) -> Clip:
    """The clip of what `SpeechModel` takes: a path, `-`, or samples, which `where` names in messages."""
    if is_standard_input(audio):
        return piped_clip(options, slots)
    if isinstance(audio, str | os.PathLike):
        [row] = read_media([Path(audio).expanduser()])
        if row.cut is None:
            raise InputError(row.problem, row.problem_kind)
        return dataclasses.replace(clip_of(row, options, None), slots=slots)
    if isinstance(audio, tuple):
        if len(audio) != 2 or not isinstance(audio[1], int | float | np.number):
            raise InputError(
                f"{where}: a tuple must be (samples, sample_rate). Give several clips as a list."
            )
        audio, sample_rate = audio
    if sample_rate is None:
        raise InputError(f"{where}: samples need their rate. Pass sample_rate, or (samples, rate).")
    try:
        channels = channels_of(audio, options.channel_number)
        require_rate(sample_rate)
        load = partial(to_model_audio, [channels], sample_rate)
        if channels.size and (len(channels) > 1 or options.channel == EACH):
            seconds = channels.shape[1] / sample_rate
            return Clip(where, seconds, load, slots, lambda _, downmix: downmix([channels], sample_rate))
        samples = load()
    except InputError as error:
        raise InputError(f"{where}: {error}", error.kind) from None
    return Clip(where, len(samples) / SAMPLE_RATE, lambda: samples, slots)


def clip_of(row: Row, options: DecodeOptions, overrides: Slots | None) -> Clip:
    """The clip of a row that has audio. `overrides` are prompt slots that win over the row's own."""
    cut = row.cut
    assert cut is not None
    offset, source = cut.start, plain_source(cut)
    if options.timestamps and source is not None and source.type == "file":
        # Whatever is wrong with the file is told when it is read.
        with suppress(InputError), open_audio(source.source) as file:
            offset += max(sound_delay(file, options.audio_track), 0.0)
    load, blocks = partial(load_audio, cut), partial(_read_cut, cut, options)
    return Clip(row.where, cut.duration, load, slots_of(cut, overrides), blocks, offset, speaker_of(cut))


def speaker_of(cut: Cut) -> str | None:
    """None if the cut names no speaker, or several."""
    speakers = {supervision.speaker for supervision in cut.supervisions} - {None, ""}
    return str(speakers.pop()) if len(speakers) == 1 else None


def _read_cut(
    cut: Cut, options: DecodeOptions, on_damage: OnDamage, downmix: Downmix
) -> Iterator[np.ndarray]:
    if (source := plain_source(cut)) is None:
        if options.audio_track or options.channel_number is not None:
            raise InputError("its audio is mixed or transformed, so it has no track or channel to choose.")
        yield from downmix(audio_blocks(cut), cut.sampling_rate)
        return
    if shortfall := (cut.custom or {}).get(SHORTFALL_FIELD):
        on_damage(str(shortfall))
    channels, own = chosen_channels(options), np.atleast_1d(cut.channel).tolist()
    if channels is None and options.channel != EACH and not options.audio_track and own != source.channels:
        channels = [source.channels.index(channel) for channel in own]
    # A cut that runs to the end is read to the end, which shows a cut-off file, and suits a longer track.
    duration = None if cut.recording.duration - cut.end < 1e-6 else cut.duration
    is_file = source.type == "file"
    with open_audio(source.source) if is_file else nullcontext(io.BytesIO(source.source)) as file:
        yield from read_blocks(
            file,
            on_damage,
            offset=cut.start,
            duration=duration,
            track=options.audio_track,
            channels=channels,
            downmix=downmix,
        )


def plain_source(cut: Cut) -> AudioSource | None:
    """The file or bytes of a cut that is simply a stretch of one recording."""
    if not isinstance(cut, DataCut) or not cut.has_recording or cut.recording.transforms:
        return None
    source, *others = cut.recording.sources
    return source if not others and source.type in ("file", "memory") and not _holds_tokens(source) else None


def _holds_tokens(source: AudioSource) -> bool:
    """Whether it is codec tokens, which are held in memory or as a member of an index's file of audio."""
    if source.type == "memory":
        return is_token_audio(io.BytesIO(source.source))
    if split_source(source.source)[1] is None:
        return False
    with suppress(InputError), open_audio(source.source) as file:  # Reported when it is read.
        return isinstance(file, io.BytesIO | io.BufferedReader) and is_token_audio(file)
    return False


def chosen_channels(options: DecodeOptions) -> list[int] | None:
    """As `read_blocks` takes them."""
    return None if options.channel_number is None else [options.channel_number]


# The rows of a job


@contextmanager
def input_rows(inputs: Sequence[Data], *, with_text: bool) -> Iterator[list[Row]]:
    """Every row of every input. Their audio can be read until the block ends."""
    if sum(map(is_standard_input, inputs)) > 1:
        raise InputError("Standard input can be read only once. Give - once.")
    with tempfile.TemporaryDirectory(prefix="nemo_like-") as folder:
        rows, num_bytes = [], 0
        with Progress("Reading", None) as progress:
            for data in inputs:
                is_piped = is_standard_input(data)
                # A caller's own cuts are in memory already, and are not ours to change.
                is_ours = not isinstance(parse_source(data).path, CutSet)
                for row in [_saved_input(Path(folder))] if is_piped else iter_rows(data, with_text=with_text):
                    for source in audio_sources(row.cut) if is_ours and row.cut is not None else []:
                        num_bytes += len(source.source) if source.type == "memory" else 0
                        if source.type == "memory" and num_bytes > _MAX_BYTES_HELD:
                            _move_to_disk(source, Path(folder, _HELD_AUDIO_NAME))
                    rows.append(row)
                    progress.advance()
        yield rows


@contextmanager
def rows_by_source(inputs: Sequence[Data]) -> Iterator[list[tuple[str, list[Row]]]]:
    """As `input_rows` with text, under the name of each input, or of each source that a NeMo config lists."""
    sources: list[Data] = []
    for data in inputs:
        path = parse_source(data).path
        is_config = not isinstance(path, CutSet) and NemoConfig.detects(Path(path))
        sources += getattr(open_source(data, with_text=True), "listed", [data]) if is_config else [data]
    with ExitStack() as stack:
        yield [(_name_of(data), stack.enter_context(input_rows([data], with_text=True))) for data in sources]


def _name_of(data: Data) -> str:
    spec = parse_source(data)
    path = spec.label if isinstance(spec.path, CutSet) else os.fspath(spec.path)
    return spec.name or " ".join(filter(None, (path, spec.subset, spec.split)))


def _move_to_disk(source: AudioSource, path: Path) -> None:
    if not is_token_audio(io.BytesIO(source.source)):
        with path.open("ab") as file:
            member = member_source(path, file.tell(), file.write(source.source))
        source.type, source.source = "file", member


def is_lasting_file(source: AudioSource) -> bool:
    """Whether it is a file that is still there after `input_rows` has ended."""
    return source.type == "file" and Path(file_of(source.source)).name != _HELD_AUDIO_NAME


# Standard input


def is_standard_input(data: object) -> bool:
    return isinstance(data, str) and data == _STANDARD_INPUT


def piped_clip(options: DecodeOptions, slots: Slots) -> Clip:
    """Standard input, decoded as it arrives. It can be read only once, so its channels are averaged."""
    if options.channel == EACH:
        raise InputError(_SAVE_THE_PIPE)

    def on_call() -> None:
        warn(f"{_STANDARD_INPUT_NAME} has a speaker on each channel, and they are averaged. {_SAVE_THE_PIPE}")

    def blocks(on_damage: OnDamage, _: Downmix = model_blocks) -> Iterator[np.ndarray]:
        file, downmix = (
            _standard_input(),
            model_blocks if options.channel else partial(watched_mix, on_call=on_call),
        )
        with ExitStack() as stack:
            # An MP4's index may come last, so it cannot be decoded until it is whole.
            if not file.seekable() and isinstance(file, io.BufferedReader) and file.peek(8)[4:8] == b"ftyp":
                shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
            yield from read_blocks(
                file, on_damage, track=options.audio_track, channels=chosen_channels(options), downmix=downmix
            )

    return Clip(_STANDARD_INPUT_NAME, 0.0, lambda: np.concatenate([*blocks(lambda _: None)]), slots, blocks)


def _saved_input(folder: Path) -> Row:
    """All of standard input, as a file in `folder`."""
    path = folder / _STANDARD_INPUT_NAME
    with path.open("wb") as file:
        shutil.copyfileobj(_standard_input(), file)
    [row] = read_media([path])
    problem = row.problem and row.problem.replace(str(path), "it")
    fields = {"audio_filepath": _STANDARD_INPUT}
    return Row(
        _STANDARD_INPUT_NAME, fields, row.cut, problem, audio_path=str(path), problem_kind=row.problem_kind
    )


def _standard_input() -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError(
            "- reads audio from standard input, and nothing is piped to it. Give a file instead."
        )
    return sys.stdin.buffer
