"""Makes calls and ordinary stereo from a manifest's clips, and scores the default beside `--channel mix`.

    python -m benchmarks.calls MANIFEST [--model MODEL] [--count 6]

A call is two clips from the two halves of the manifest, one on each channel. Where they overlap, the order of
the words is open to choice, so text that has its channel is scored against that channel's clip.
"""

import argparse
from collections.abc import Callable

import numpy as np

import nemo_like
from benchmarks.machine import processor_name
from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import text_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.text.metrics import Utterance, score


def delayed(samples: np.ndarray, seconds: float) -> np.ndarray:
    return np.pad(samples, (round(seconds * SAMPLE_RATE), 0))[: len(samples)]


def call(first: np.ndarray, second: np.ndarray, start: float, bleed: float = 0.0) -> np.ndarray:
    """The second speaker comes in after the fraction `start` of the first. Bleed is 20 ms late."""
    lead = round(start * len(first))
    pair = np.zeros((2, max(len(first), lead + len(second))), np.float32)
    pair[0, : len(first)], pair[1, lead : lead + len(second)] = first, second
    return pair + bleed * np.stack([delayed(pair[1], 0.02), delayed(pair[0], 0.02)])


def panned(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    both = np.concatenate([first, second])
    return np.stack([both, 0.5 * delayed(both, 0.02)])


KINDS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "in turn": lambda a, b: call(a, b, 1.0),
    "half overlapped": lambda a, b: call(a, b, 0.5),
    "both at once": lambda a, b: call(a, b, 0.0),
    "half overlapped, bleed at -15 dB": lambda a, b: call(a, b, 0.5, 0.18),
    "ordinary stereo": panned,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--count", type=int, default=6)
    arguments = parser.parse_args()
    model, rows = nemo_like.load(arguments.model), read_rows(arguments.manifest, with_text=True)
    rows = rows[:: len(rows) // (2 * arguments.count)][: 2 * arguments.count]
    pairs = list(zip(rows[: arguments.count], rows[arguments.count :], strict=True))

    def wer(transcripts: list[nemo_like.Transcript]) -> float:
        texts = [
            " ".join(s.text for s in sorted(t.segments, key=lambda s: s.channel or 0)) for t in transcripts
        ]
        truths = [f"{text_of(first.cut)} {text_of(second.cut)}" for first, second in pairs]
        return score([Utterance("", *both, None) for both in zip(truths, texts, strict=True)])["wer"]

    print(f"{processor_name()}, {len(pairs)} recordings of each kind")
    for name, make in KINDS.items():
        audio = [make(load_audio(first.cut), load_audio(second.cut)) for first, second in pairs]
        default, mix = (
            model.transcribe(audio, SAMPLE_RATE, timestamps="segment", channel=c) for c in (None, "mix")
        )
        num_calls = sum(any(s.channel is not None for s in transcript.segments) for transcript in default)
        print(f"{name}: {num_calls} taken for calls, WER {wer(default):.1f}, and with mix {wer(mix):.1f}")


if __name__ == "__main__":
    main()
