"""Measures the accuracy of long transcription, word times, silence and `align` on one recording.

python benchmarks/long_audio.py AUDIO SRT [--model openai/whisper-tiny] [--beam 1] [--only PART ...]
                                [--precision auto] [--starts 5] [--speakers MANIFEST ...]

The SRT holds the true English utterances. The `peer` part needs faster-whisper, which runs in int8 if we do.
With `--speakers`, the `seams` and `peer` parts use other recordings: about two minutes of each speaker's
clips, joined.
"""

import argparse
import math
import re
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

import nemo_like
from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import iter_rows
from nemo_like.inference.prepare import choose_precision
from nemo_like.text.alignment import matching_pairs
from nemo_like.text.metrics import Utterance, score
from nemo_like.text.normalizers import basic

SPEAKER_SECONDS = 120
FOREIGN = "the committee will publish its report on the price of electricity before the end of the month"


def read_cues(path: Path) -> list[tuple[float, float, str]]:
    def seconds(stamp: str) -> float:
        return float(np.dot([float(part) for part in stamp.replace(",", ".").split(":")], [3600, 60, 1]))

    cues = re.findall(r"(\S+) --> (\S+)\n(.+?)(?:\n\n|\Z)", path.read_text(), re.DOTALL)
    return [(seconds(start), seconds(end), " ".join(text.split())) for start, end, text in cues]


def wer(references: list[str], predictions: list[str]) -> float:
    pairs = zip(references, predictions, strict=True)
    return score([Utterance("", truth, text, "en") for truth, text in pairs], "english")["wer"]


def join_speakers(manifests: list[Path]) -> list[tuple[np.ndarray, str]]:
    speakers = defaultdict(list)
    for row in (row for path in manifests for row in iter_rows(path, with_text=True)):
        if sum(other.cut.duration for other in speakers[row.fields["speaker"]]) < SPEAKER_SECONDS:
            speakers[row.fields["speaker"]].append(row)
    return [
        (np.concatenate([load_audio(row.cut) for row in rows]), " ".join(row.fields["text"] for row in rows))
        for rows in speakers.values()
    ]


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.model, self.beam, self.folder = nemo_like.load(arguments.model), arguments.beam, folder
        self.precision, self.speakers = arguments.precision, join_speakers(arguments.speakers)
        self.num_starts = arguments.starts
        self.path, self.cues = arguments.audio, read_cues(arguments.srt)
        self.audio, self.texts = from_array(*read_audio(self.path)), [text for _, _, text in self.cues]
        self.clips = [self.audio[round(a * SAMPLE_RATE) : round(b * SAMPLE_RATE)] for a, b, _ in self.cues]

    def hear(self, audio, **options):
        options |= {"language": "en", "beam": self.beam, "precision": self.precision}
        return self.model.transcribe(audio, SAMPLE_RATE, **options)

    def utterances(self) -> None:
        print(f"utterances one by one: {wer(self.texts, [t.text for t in self.hear(self.clips)]):.2f}% WER")

    def whole(self) -> None:
        transcript = self.hear(self.audio, timestamps="word")
        print(f"whole: {wer([' '.join(self.texts)], [transcript.text]):.2f}% WER")
        self.times(transcript, self.cues)

    def times(self, transcript, cues) -> None:
        truth = [(word, start, end) for start, end, text in cues for word in text.split()]
        words = [word for segment in transcript.segments for word in segment.words]
        pairs = matching_pairs([basic(word.word).strip() for word in words], [word for word, _, _ in truth])
        # A word that was misheard belongs to the utterance of the matched word before it or after it.
        places, true_places = np.array(pairs).T
        num_right = 0
        for index, word in enumerate(words):
            before = true_places[max(np.searchsorted(places, index, "right") - 1, 0)]
            after = true_places[min(np.searchsorted(places, index), len(places) - 1)]
            num_right += truth[before][1] - 0.5 <= word.start and word.end <= truth[after][2] + 0.5
        print(f"  {num_right} of {len(words)} words lie within 0.5 s of their utterance")

    def compare(self, name: str, text_of) -> None:
        if not self.speakers:
            return self.from_each_start(name, text_of)
        rate = wer([text for _, text in self.speakers], [text_of(audio) for audio, _ in self.speakers])
        print(f"{name}: {rate:.2f}% WER on {len(self.speakers)} speakers")

    def from_each_start(self, name: str, text_of) -> None:
        """Starting at another utterance, and going round, moves every seam. The first is the true start."""
        rates = []
        for first in range(0, len(self.cues), math.ceil(len(self.cues) / self.num_starts)):
            order = np.roll(np.arange(len(self.cues)), -first)
            text = text_of(np.concatenate([self.clips[index] for index in order]))
            rates.append(wer([" ".join(self.texts[index] for index in order)], [text]))
        print(f"{name}: {' '.join(f'{rate:.2f}' for rate in rates)}, mean {np.mean(rates):.2f}% WER")

    def seams(self) -> None:
        for vad in (True, False):
            self.compare(f"{vad=}", lambda audio, vad=vad: self.hear(audio, vad=vad).text)

    def silence(self) -> None:
        for level in (0.0, 0.003, 0.02):
            noise = np.random.default_rng(0).normal(0, level, 360 * SAMPLE_RATE).astype(np.float32)
            print(f"6 minutes of noise at {level} RMS: {len(self.hear(noise).text.split())} words")
            cues = []
            for start, index in zip((41.3, 118.0, 209.5, 331.0), (1, 4, 9, 15), strict=True):
                clip = self.clips[index % len(self.clips)]
                noise[round(start * SAMPLE_RATE) :][: len(clip)] += clip
                cues.append((start, start + len(clip) / SAMPLE_RATE, self.texts[index % len(self.clips)]))
            transcript = self.hear(noise, timestamps="word")
            rate = wer([" ".join(text for _, _, text in cues)], [transcript.text])
            print(f"  with four sentences scattered through them: {rate:.2f}% WER")
            self.times(transcript, cues)

    def align(self) -> None:
        soundfile.write(self.folder / "long.flac", self.audio, SAMPLE_RATE)
        removed, inserted, texts = len(self.cues) // 3, 2 * len(self.cues) // 3, list(self.texts)
        texts[removed], texts[inserted] = "", f"{FOREIGN} {texts[inserted]}"
        (self.folder / "long.txt").write_text(" ".join(texts))
        out = self.folder / "windows.jsonl"
        report = nemo_like.align(
            self.model, self.folder / "long.flac", out, language="en", precision=self.precision, quiet=True
        )
        rows = nemo_like.transcribe(self.model, out, beam=self.beam, precision=self.precision, quiet=True)
        start, end, _ = self.cues[removed]
        overlap = sum(max(min(end, r["offset"] + r["duration"]) - max(start, r["offset"]), 0) for r in rows)
        foreign = FOREIGN.split()
        pairs = [" ".join(foreign[index : index + 3]) for index in range(len(foreign) - 2)]
        print(
            f"align: kept {report['kept_percent']}% in {len(rows)} windows, which score "
            f"{wer([row['text'] for row in rows], [row['pred_text'] for row in rows]):.2f}% WER\n"
            f"  they hold {overlap:.2f} s of the removed sentence's {end - start:.2f} s with its pauses, and "
            f"{sum(pair in row['text'] for row in rows for pair in pairs)} word triples of the foreign one"
        )
        for span in report["dropped"]:
            print(
                "  dropped", *(span[name] for name in ("start", "end", "reason", "text", "heard")), sep=" | "
            )

    def peer(self) -> None:
        import faster_whisper
        from ctranslate2.converters import TransformersConverter

        exported = nemo_like.export(self.model, self.folder / "exported", to="transformers")
        TransformersConverter(str(exported), copy_files=["tokenizer.json"]).convert(str(self.folder / "ct2"))
        kind = "int8" if choose_precision(self.model, self.precision) == "int8" else "float32"
        theirs = faster_whisper.WhisperModel(str(self.folder / "ct2"), "cpu", compute_type=kind)
        runs = {
            "defaults": (theirs, {}),
            "vad_filter": (theirs, {"vad_filter": True}),
            "batched": (faster_whisper.BatchedInferencePipeline(theirs), {}),
        }
        for name, (runner, options) in runs.items():
            run = partial(runner.transcribe, language="en", beam_size=self.beam, **options)
            self.compare(
                f"faster-whisper {faster_whisper.__version__}, {kind}, {name}",
                lambda audio, run=run: "".join(segment.text for segment in run(audio)[0]),
            )


def main() -> None:
    parts = ("utterances", "whole", "seams", "silence", "align", "peer")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path)
    parser.add_argument("srt", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--beam", type=int, default=1)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--speakers", nargs="+", type=Path, default=[], metavar="MANIFEST")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments, Path(folder))
        for part in arguments.only:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
