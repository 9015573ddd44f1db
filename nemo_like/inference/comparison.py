"""Runs an export in its own runtime, and compares what it writes with what we do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from nemo_like.audio.chunking import Window
from nemo_like.errors import InputError, Problem, first_line
from nemo_like.inference.check_audio import Case, CheckAudio
from nemo_like.inference.drafts import Draft
from nemo_like.inference.listening import decoding, encode
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.runtimes import Runtime
from nemo_like.inference.searching import Searcher
from nemo_like.inference.statistics import Statistics
from nemo_like.inference.transcriber import transcribe_clips
from nemo_like.logging import Progress, warn
from nemo_like.model import Model
from nemo_like.text.protocols import Slots
from nemo_like.text.scoring import Utterance, score

# An export holds the weights whole, so a faster number format on our side would be the only difference.
_OPTIONS = DecodeOptions(precision="fp32")


class _RuntimeFailed(Exception):
    pass


@dataclass(frozen=True)
class _Pair:
    case: Case
    slots: Slots
    ours: str
    theirs: str = ""


def _our_texts(model: Model, cases: Sequence[Case], stage: str | None) -> list[_Pair]:
    """As `evaluate` gives them."""
    pairs, outcomes = [], transcribe_clips(model, [case.clip for case in cases], _OPTIONS, stage=stage)
    for case, outcome in zip(cases, outcomes, strict=True):
        if isinstance(outcome, Problem) or outcome.warning:
            warn(str(outcome) if isinstance(outcome, Problem) else f"{case.clip.where}: {outcome.warning}")
        else:
            slots = model.prompt.resolve({**case.clip.slots, "source_lang": outcome.language})
            pairs.append(_Pair(case, slots, outcome.text))
    return pairs


def _run(runtime: Runtime, call: str, audio: np.ndarray) -> str:
    try:
        return runtime.run(call, audio)
    except Exception as error:  # Another library's, of any kind.
        raise _RuntimeFailed(first_line(error)) from error


def _greedy(model: Model, audio: np.ndarray, slots: Slots) -> Draft:
    """As other runtimes decode: the whole clip in the full window, with no second try."""
    window = "full" if "full" in model.network.encoder.windows else None
    with decoding(model, _OPTIONS.precision):
        draft = Draft(Window(0, audio), slots, encode(model, [audio], window)[0], [])
        return Searcher(model, _OPTIONS, Statistics()).search([draft], 1)[0]


def is_same_text(ours: str, theirs: str, *, truncated: bool = False) -> bool:
    """Each runtime cuts an endless text off at a limit of its own, perhaps inside a character."""
    ours, theirs = ("".join(text.split()) if truncated else " ".join(text.split()) for text in (ours, theirs))
    if not truncated:
        return ours == theirs
    shorter, longer = sorted((ours.rstrip("\ufffd"), theirs.rstrip("\ufffd")), key=len)
    return longer.startswith(shorter) and bool(shorter or not longer)


def _wer(pairs: Sequence[_Pair], texts: Iterator[tuple[str | None, str]]) -> float | None:
    utterances = [
        Utterance(pair.case.clip.where, reference, text, pair.slots["target_lang"])
        for pair, (reference, text) in zip(pairs, texts, strict=True)
        if reference is not None
    ]
    return score(utterances)["wer"]


def _figures(pairs: Sequence[_Pair], origin: str) -> dict[str, Any]:
    """`drift` is the WER of their text against ours, which needs no references."""
    return {
        "from": origin,
        "count": len(pairs),
        "seconds": round(sum(pair.case.clip.duration for pair in pairs), 1),
        "our_wer": _wer(pairs, ((pair.case.reference, pair.ours) for pair in pairs)),
        "their_wer": _wer(pairs, ((pair.case.reference, pair.theirs) for pair in pairs)),
        "drift": _wer(pairs, ((pair.ours, pair.theirs) for pair in pairs)),
    }


def _compare_clips(model: Model, runtime: Runtime, pairs: list[_Pair], origin: str) -> dict[str, Any]:
    num_padded, differences = 0, []
    with Progress(f"Running {runtime.name}", len(pairs), enabled=len(pairs) > 1) as progress:
        for index, pair in enumerate(pairs):
            audio = pair.case.clip.load()[: model.network.encoder.max_samples]
            call = runtime.greedy_call(pair.slots)
            pairs[index] = replace(pair, theirs=(theirs := _run(runtime, call, audio)))
            progress.advance()
            if is_same_text(pair.ours, theirs):
                continue
            draft = _greedy(model, audio, pair.slots)
            if is_same_text(ours := model.tokenizer.decode(draft.tokens), theirs, truncated=draft.truncated):
                continue
            padded = None if runtime.padding is None else _run(runtime, f"{runtime.padding}\n{call}", audio)
            if padded is not None and is_same_text(ours, padded, truncated=draft.truncated):
                num_padded += 1
            else:
                differences.append({"where": pair.case.clip.where, "ours": ours, "theirs": theirs})
    num_same = len(pairs) - num_padded - len(differences)
    return _figures(pairs, origin) | {
        "same": num_same,
        "same_if_padded": num_padded,
        "differences": differences,
    }


def _compare_recordings(model: Model, runtime: Runtime, audio: CheckAudio) -> dict[str, Any]:
    pairs = _our_texts(model, audio.recordings, "Transcribing long recordings")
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


def compare(model: Model, runtime: Runtime, location: str, audio: CheckAudio) -> dict[str, Any]:
    """Has `clips`, `slots` and perhaps `recordings`; or why it was `skipped`; or the runtime's `error`."""
    if find_spec(runtime.module) is None:
        return {"skipped": f"{runtime.name} is not installed. Run: {runtime.install}"}
    try:
        runtime.load(location)
    except ImportError as error:
        return {"skipped": f"{runtime.title()} is too old or incomplete ({first_line(error)})."}
    except Exception as error:
        return {"error": first_line(error)}
    pairs = _our_texts(model, audio.clips, "Transcribing" if len(audio.clips) > 1 else None)
    if not pairs:
        return {"error": "no clip could be read"}
    try:
        outcome = {"clips": _compare_clips(model, runtime, pairs, audio.clips_from), "slots": pairs[0].slots}
    except (_RuntimeFailed, InputError) as error:
        return {"error": str(error)}
    return outcome | ({"recordings": _compare_recordings(model, runtime, audio)} if audio.recordings else {})
