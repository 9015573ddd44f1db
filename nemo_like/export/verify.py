"""Checks an export: runs it in its own runtime, and compares what it writes with what we do.

The outcome is a report of plain values, which report.py puts into words.
"""

import itertools
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.data.cuts import Row
from nemo_like.data.screening import require_decodable, require_reference
from nemo_like.errors import InputError, Problem, first_line
from nemo_like.export.runtime import Runtime
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import decoding, encode
from nemo_like.inference.hypothesis import WindowHypothesis
from nemo_like.inference.inputs import Clip, as_clip, clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.transcribe import transcribe_clips
from nemo_like.logging import Progress, warn
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, score
from nemo_like.text.prompt import Slots
from nemo_like.text.words import with_leading_space

T = TypeVar("T")

# One of the demo's synthetic clips.
BUNDLED_CLIP = Path(__file__).with_name("check_clip.opus")
MAX_CLIPS, MAX_RECORDINGS = 200, 10
_JOINED_SECONDS, _PAUSE_SECONDS = 120.0, 0.5
# The slots that every runtime takes. The others keep their defaults on both sides.
_SHARED_SLOTS = ("source_lang", "target_lang", "pnc")
# The weights as they are, and the average of the channels, so that any difference is the export's.
_OPTIONS = DecodeOptions(precision="fp32", channel="mix")
_NUM_TIMED_CLIPS = 5


# Choosing the audio


@dataclass(frozen=True)
class CheckedClip:
    """A clip or long recording to run both ways, with its reference if it has one."""

    clip: Clip
    reference: str | None = None


@dataclass(frozen=True)
class CheckAudio:
    """The audio that an export is checked on: clips that fit one window, and long recordings."""

    clips: list[CheckedClip]
    recordings: list[CheckedClip]
    # Where the clips and the recordings are from, in words that hold no path.
    clips_from: str
    recordings_from: str = ""


def bundled_audio(slots: Slots) -> CheckAudio:
    clip = as_clip(BUNDLED_CLIP, None, DecodeOptions(), slots, "")
    return CheckAudio([CheckedClip(replace(clip, where="the bundled clip"))], [], "bundled")


def choose_audio(runtime: Runtime, rows: Sequence[Row], overrides: Slots) -> CheckAudio:
    """Clips spread over the rows, and as many of the shortest long recordings as the runtime has time for."""
    model, long_seconds = runtime.model, runtime.long_seconds
    lost = set(model.prompt.languages) - runtime.language_codes().keys()
    found = [_case(model, row, overrides, lost) for row in rows]
    cases = [one for one in found if isinstance(one, CheckedClip)]
    problems = [one for one in found if isinstance(one, Problem)]
    if not cases:
        raise InputError(
            f"The data to check with has no usable row. {problems[0] if problems else ''}".strip()
        )
    for problem in problems:
        warn(str(problem))
    short = [case for case in cases if case.clip.duration <= model.max_seconds]
    long = sorted((c for c in cases if c.clip.duration > model.max_seconds), key=lambda c: c.clip.duration)
    clips, clips_from = _spread(short, MAX_CLIPS), "rows"
    if not short:
        clips, clips_from = [_start_of(case, model.max_seconds) for case in long[:MAX_RECORDINGS]], "starts"
    if not long_seconds:
        return CheckAudio(clips, [], clips_from)
    if whole := _within(long[:MAX_RECORDINGS], long_seconds):
        return CheckAudio(clips, whole, clips_from, "rows")
    if long:
        return CheckAudio(clips, [_start_of(long[0], long_seconds)], clips_from, "starts")
    return CheckAudio(clips, _joined(model, short), clips_from, "joined")


def _spread(items: Sequence[T], count: int) -> list[T]:
    places = np.linspace(0, len(items) - 1, min(len(items), count)).round().astype(int)
    return [items[place] for place in places]


def _case(model: Model, row: Row, overrides: Slots, lost: Collection[str]) -> CheckedClip | Problem:
    if row.cut is None or row.problem:
        return Problem(row.where, str(row.problem))
    try:
        clip = clip_of(row, DecodeOptions(), overrides)
        slots = require_decodable(model, clip.slots)
    except InputError as error:
        return Problem(row.where, str(error))
    if slots["source_lang"] in lost:
        return Problem(
            row.where, f"this export has lent the code {slots['source_lang']} to another language."
        )
    # An unknown language stays unset, and so does the target that would follow it.
    clip = replace(clip, slots={name: slots[name] for name in _SHARED_SLOTS if name in slots})
    try:
        return CheckedClip(clip, model.prompt.plain_text(require_reference(row.cut), slots))
    except InputError:
        return CheckedClip(clip)


def _within(cases: Sequence[CheckedClip], seconds: float) -> list[CheckedClip]:
    totals = itertools.accumulate(case.clip.duration for case in cases)
    return [case for case, total in zip(cases, totals, strict=True) if total <= seconds]


def _start_of(case: CheckedClip, seconds: float) -> CheckedClip:
    return CheckedClip(
        Clip(case.clip.where, seconds, partial(_first_samples, case.clip, seconds), case.clip.slots)
    )


def _first_samples(clip: Clip, seconds: float) -> np.ndarray:
    wanted, blocks = round(seconds * SAMPLE_RATE), [np.zeros(0, dtype=np.float32)]
    for block in clip.read(lambda _: None):
        blocks.append(block[:wanted])
        if (wanted := wanted - len(block)) <= 0:
            break
    return np.concatenate(blocks)


def _joined(model: Model, clips: Sequence[CheckedClip]) -> list[CheckedClip]:
    """One recording of clips that share a prompt. Most data is short clips, and most use is not."""
    parts = _within([case for case in clips if case.clip.slots == clips[0].clip.slots], _JOINED_SECONDS)
    seconds = sum(case.clip.duration + _PAUSE_SECONDS for case in parts)
    if seconds <= model.max_seconds:
        return []

    def load() -> np.ndarray:
        pause = round(_PAUSE_SECONDS * SAMPLE_RATE)
        return np.concatenate([np.pad(case.clip.load(), (0, pause)) for case in parts])

    texts = [with_leading_space(case.reference) for case in parts if case.reference is not None]
    reference = "".join(texts).strip() if len(texts) == len(parts) else None
    return [CheckedClip(Clip("the joined clips", seconds, load, clips[0].clip.slots), reference)]


# Comparing


class _RuntimeFailed(Exception):
    """The other runtime raised an error."""


@dataclass(frozen=True)
class _TextPair:
    """What we and the other runtime wrote for one clip."""

    case: CheckedClip
    slots: Slots
    ours: str
    theirs: str = ""


def compare(
    runtime: Runtime, location: str, files: Sequence[Path], device: str, audio: CheckAudio
) -> dict[str, Any]:
    """The report's `clips`, `slots`, `recordings` and `quantizing`; or why it was `skipped`; or an `error`.

    `location` is what the runtime loads, and `files` are all that it wrote.
    """
    if find_spec(runtime.module) is None:
        return {"skipped": f"{runtime.name} is not installed. Run: {runtime.install}"}
    try:
        runtime.load(location, device)
    except ImportError as error:
        return {"skipped": f"{runtime.title()} is too old or incomplete ({first_line(error)})."}
    except Exception as error:
        return {"error": first_line(error)}
    pairs = _our_texts(runtime.model, audio.clips, "Transcribing" if len(audio.clips) > 1 else None)
    if not pairs:
        return {"error": "no clip could be read"}
    try:
        outcome: dict[str, Any] = {
            "clips": _compare_clips(runtime, pairs, audio.clips_from),
            "slots": pairs[0].slots,
        }
        outcome["clips"] |= _time_short_window(runtime, pairs)
    except (_RuntimeFailed, InputError) as error:
        return {"error": str(error)}
    if audio.recordings:
        outcome["recordings"] = _compare_recordings(runtime, audio)
    runtime.unload()
    if runtime.quantize:
        outcome["quantizing"] = _cost_of_quantizing(runtime, device, pairs) | {"bytes_after": _size(files)}
    return outcome


def _samples(model: Model, pair: _TextPair) -> np.ndarray:
    return pair.case.clip.load()[: model.network.encoder.max_samples]


def _compare_clips(runtime: Runtime, pairs: list[_TextPair], origin: str) -> dict[str, Any]:
    model, num_padded, differences = runtime.model, 0, []
    with Progress(f"Running {runtime.name}", len(pairs), enabled=len(pairs) > 1) as progress:
        for index, pair in enumerate(pairs):
            audio = _samples(model, pair)
            call = runtime.clip_call(pair.slots)
            pairs[index] = replace(pair, theirs=(theirs := _run(runtime, call, audio)))
            progress.advance()
            if is_same_text(pair.ours, theirs):
                continue
            # Our usual text may come from a fitted window or a second try, which the runtime lacks.
            greedy = _greedy(runtime, audio, pair.slots)
            ours = model.tokenizer.decode(greedy.tokens)
            if greedy.truncated and call != runtime.greedy_call(pair.slots):  # Its own second try is random.
                theirs = _run(runtime, runtime.greedy_call(pair.slots), audio)
            if is_same_text(ours, theirs, truncated=greedy.truncated):
                continue
            padded = None if runtime.padding is None else _run(runtime, f"{runtime.padding}\n{call}", audio)
            if padded is not None and is_same_text(ours, padded, truncated=greedy.truncated):
                num_padded += 1
            else:
                differences.append({"where": pair.case.clip.where, "ours": ours, "theirs": theirs})
    num_same = len(pairs) - num_padded - len(differences)
    return _figures(pairs, origin) | {
        "same": num_same,
        "same_if_padded": num_padded,
        "differences": differences,
    }


def _time_short_window(runtime: Runtime, pairs: Sequence[_TextPair]) -> dict[str, float]:
    """The `speedup` of a call that shortens the window, on a few clips."""
    seconds = np.zeros(2)
    for pair in _spread(pairs, _NUM_TIMED_CLIPS):
        if (full_call := runtime.full_window_call(pair.slots)) is None:
            return {}
        audio = _samples(runtime.model, pair)
        for index, call in enumerate((full_call, runtime.greedy_call(pair.slots))):
            started = time.perf_counter()
            _run(runtime, call, audio)
            seconds[index] += time.perf_counter() - started
    return {"speedup": round(float(seconds[0] / seconds[1]), 2)}


def _cost_of_quantizing(runtime: Runtime, device: str, pairs: Sequence[_TextPair]) -> dict[str, Any]:
    """Runs the clips through an unquantised export, since the runtime has differences of its own."""
    whole, texts = type(runtime)(runtime.model), []
    try:
        with tempfile.TemporaryDirectory(prefix="nemo_like-", ignore_cleanup_errors=True) as folder:
            whole.write(path := Path(folder, whole.file_name or ""))
            size = _size(Path(folder).iterdir())
            whole.load(str(path), device)
            with Progress(f"Running it in {whole.precision}", len(pairs), enabled=len(pairs) > 1) as progress:
                for pair in pairs:
                    texts.append(whole.run(whole.clip_call(pair.slots), _samples(whole.model, pair)))
                    progress.advance()
    except Exception as error:  # A full disk, or another library's. The export itself is sound.
        return {"error": first_line(error)}
    both = list(zip(pairs, texts, strict=True))
    return {
        "from": whole.precision,
        "count": len(pairs),
        "num_changed": sum(not is_same_text(text, pair.theirs) for pair, text in both),
        "wer_before": _wer(pairs, ((pair.case.reference, text) for pair, text in both)),
        "bytes_before": size,
    }


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _compare_recordings(runtime: Runtime, audio: CheckAudio) -> dict[str, Any]:
    pairs = _our_texts(runtime.model, audio.recordings, "Transcribing long recordings")
    if not pairs:
        return {"error": "none could be read"}
    try:
        with Progress(f"Running {runtime.name} on long recordings", len(pairs)) as progress:
            for index, pair in enumerate(pairs):
                call = runtime.default_call(pair.slots)
                pairs[index] = replace(pair, theirs=_run(runtime, call, pair.case.clip.load()))
                progress.advance()
    except (_RuntimeFailed, InputError) as error:
        return {"error": str(error)}
    return _figures(pairs, audio.recordings_from) | {"call": runtime.default_call(pairs[0].slots)}


def _our_texts(model: Model, cases: Sequence[CheckedClip], stage: str | None) -> list[_TextPair]:
    """Our text for each clip that can be read, as `evaluate` gives it."""
    pairs, outcomes = [], transcribe_clips(model, [case.clip for case in cases], _OPTIONS, stage=stage)
    for case, outcome in zip(cases, outcomes, strict=True):
        if isinstance(outcome, Problem) or outcome.warning:
            warn(str(outcome) if isinstance(outcome, Problem) else f"{case.clip.where}: {outcome.warning}")
        else:
            slots = model.prompt.resolve({**case.clip.slots, "source_lang": outcome.language})
            pairs.append(_TextPair(case, slots, outcome.text))
    return pairs


def _greedy(runtime: Runtime, audio: np.ndarray, slots: Slots) -> WindowHypothesis:
    """As the runtime decodes: the whole clip in its window, with no second try."""
    model, window = runtime.model, runtime.window
    with decoding(model, _OPTIONS.precision):
        hyp = WindowHypothesis(Window(0, audio), slots, encode(model, [audio], window)[0])
        return WindowDecoder(model, _OPTIONS).search([hyp])[0]


def _run(runtime: Runtime, call: str, audio: np.ndarray) -> str:
    try:
        return runtime.run(call, audio)
    except Exception as error:  # Another library's, of any kind.
        raise _RuntimeFailed(first_line(error)) from error


def is_same_text(ours: str, theirs: str, *, truncated: bool = False) -> bool:
    """Whether two texts agree but for spacing, or, if `truncated`, as far as both go.

    Each runtime cuts an endless text off at a limit of its own, perhaps inside a character.
    """
    ours, theirs = ("".join(text.split()) if truncated else " ".join(text.split()) for text in (ours, theirs))
    if not truncated:
        return ours == theirs
    shorter, longer = sorted((ours.rstrip("\ufffd"), theirs.rstrip("\ufffd")), key=len)
    return longer.startswith(shorter) and bool(shorter or not longer)


def _figures(pairs: Sequence[_TextPair], origin: str) -> dict[str, Any]:
    """`drift` is the WER of their text against ours, which needs no references."""
    return {
        "from": origin,
        "count": len(pairs),
        "seconds": round(sum(pair.case.clip.duration for pair in pairs), 1),
        "our_wer": _wer(pairs, ((pair.case.reference, pair.ours) for pair in pairs)),
        "their_wer": _wer(pairs, ((pair.case.reference, pair.theirs) for pair in pairs)),
        "drift": _wer(pairs, ((pair.ours, pair.theirs) for pair in pairs)),
    }


def _wer(pairs: Sequence[_TextPair], texts: Iterator[tuple[str | None, str]]) -> float | None:
    utterances = [
        Utterance(pair.case.clip.where, reference, text, pair.slots["target_lang"])
        for pair, (reference, text) in zip(pairs, texts, strict=True)
        if reference is not None
    ]
    return score(utterances)["wer"]
