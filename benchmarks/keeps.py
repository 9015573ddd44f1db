"""Prints what fine-tuned models kept of their starting model, on recorded speech that they never heard.

python benchmarks/keeps.py MODEL... [--start openai/whisper-tiny] [--own TEST_DATA] [--normalizer basic]
                           [--faster-whisper] [--precision fp32]

The speech is that of docs/development.md, in the folder that NEMO_LIKE_TEST_DATA names. With --own, it also
scores that test set, singly and joined into dictations of twelve clips.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nemo_like
from nemo_like.audio import SAMPLE_RATE
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.data.cuts import slots_of, text_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.text.metrics import Utterance, score

CLIPS_PER_DICTATION, PAUSE = 12, SAMPLE_RATE // 4
NUM_STARTS = 3


class Clip(NamedTuple):
    audio: np.ndarray
    text: str
    language: str


class Test(NamedTuple):
    name: str
    clips: list[Clip]
    # The points that a model may lose and still keep. None is a figure that training should improve.
    allowance: float | None
    normalizer: str = "auto"
    detects_language: bool = False
    in_faster_whisper: bool = False


def read(path: Path | str) -> list[Clip]:
    cuts = [row.cut for row in read_rows(path, with_text=True)]
    return [Clip(load_audio(cut), text_of(cut), slots_of(cut)["source_lang"] or "en") for cut in cuts]


def joined(clips: Sequence[Clip], pause: int) -> Clip:
    audio = np.concatenate([np.pad(clip.audio, (0, pause)) for clip in clips])
    return Clip(audio, " ".join(clip.text for clip in clips), clips[0].language)


def chapter_from_each_start(folder: Path) -> list[Clip]:
    """Starting at another utterance, and going round, moves every seam."""
    [row] = read_rows({"path": folder / "chapter.flac"}, with_text=True)
    audio = load_audio(row.cut)
    parts = [
        Clip(audio[round(cue.start * SAMPLE_RATE) : round(cue.end * SAMPLE_RATE)], cue.text, "en")
        for cue in row.cut.supervisions
    ]
    firsts = [start * len(parts) // NUM_STARTS for start in range(NUM_STARTS)]
    return [joined(parts[first:] + parts[:first], 0) for first in firsts]


def tests_of(arguments: argparse.Namespace) -> Iterator[Test]:
    speech = Path(os.environ["NEMO_LIKE_TEST_DATA"]) / "speech"
    if arguments.own:
        own = read(arguments.own)
        starts = range(0, len(own), CLIPS_PER_DICTATION)
        dictations = [joined(own[start : start + CLIPS_PER_DICTATION], PAUSE) for start in starts]
        yield Test("own", own, None, arguments.normalizer)
        yield Test("own, joined", dictations, None, arguments.normalizer)
    chapters = chapter_from_each_start(speech / "long")
    yield Test("read English", read(speech / "librispeech/dev.jsonl"), 1)
    yield Test("long", chapters, 2)
    yield Test("as written", read(speech / "punctuated/test.jsonl"), 2, normalizer="none")
    yield Test("five languages", read(speech / "multilingual/transcribe.jsonl"), 3, detects_language=True)
    if arguments.faster_whisper:
        yield Test("long, faster-whisper", chapters, 2, in_faster_whisper=True)


def faster_whisper_texts(model: nemo_like.SpeechModel, clips: Sequence[Clip]) -> list[str]:
    """With its defaults, which use time tokens and the previous text."""
    from faster_whisper import WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        nemo_like.export(model, folder, to="ctranslate2", check=False, quiet=True)
        theirs = WhisperModel(folder, device="cpu")
        return ["".join(segment.text for segment in theirs.transcribe(clip.audio)[0]) for clip in clips]


def word_error_rate(model: nemo_like.SpeechModel, test: Test, precision: str) -> float:
    if test.in_faster_whisper:
        texts = faster_whisper_texts(model, test.clips)
    else:
        language = None if test.detects_language else test.clips[0].language
        audio = [clip.audio for clip in test.clips]
        texts = [t.text for t in model.transcribe(audio, SAMPLE_RATE, language=language, precision=precision)]
    pairs = zip(test.clips, texts, strict=True)
    return score([Utterance("", clip.text, text, clip.language) for clip, text in pairs], test.normalizer)[
        "wer"
    ]


def can_take(model: nemo_like.SpeechModel, test: Test) -> bool:
    knows = all(clip.language in model.prompt.languages for clip in test.clips)
    return knows and (model.prompt.language_probe is not None or not test.detects_language)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--start", default="openai/whisper-tiny")
    parser.add_argument("--own")
    parser.add_argument("--normalizer", default="auto", help="for --own")
    parser.add_argument("--faster-whisper", action="store_true")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    keep_freed_memory()
    tests, before = list(tests_of(arguments)), {}
    for name in (arguments.start, *arguments.models):
        model = nemo_like.load(name)
        print(name)
        for test in (test for test in tests if can_take(model, test)):
            rate, verdict = word_error_rate(model, test, arguments.precision), ""
            if name == arguments.start:
                before[test.name] = rate
            elif test.name in before and test.allowance is not None:
                change = rate - before[test.name]
                verdict = f"{change:+6.2f}  {'keeps' if change <= test.allowance else 'LOST'}"
            print(f"  {test.name:22}{rate:6.2f}%  {verdict}", flush=True)


if __name__ == "__main__":
    main()
