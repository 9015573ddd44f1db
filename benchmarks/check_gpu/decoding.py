"""The steps that hold `nemo-like transcribe` on the device against the CPU in fp32.

In fp32 the words must be the same. In half precision a near-tie can go the other way, and a random model's
text never recovers from that. So the CPU reads the device's text instead, and says how far each token was
behind its own first choice. Reading it with another clip's audio shows what a fault would look like.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import soundfile
import torch

import nemo_like
from benchmarks.check_gpu.bench import Bench, Figure, command, read_rows
from nemo_like.inference.encode import decoding, encode
from nemo_like.model import Model

_BEAM, _TIMED = ("--beam", "4"), ("--timestamps", "word")
# In nats. A beam passes over the likeliest token on purpose.
_MAX_SHORTFALL, _MAX_SHORTFALL_OF_A_BEAM = 1.0, 3.0
_MAX_SHIFT_SECONDS, _MAX_CONFIDENCE_GAP = 0.05, 0.02

Rows = list[dict[str, Any]]


def _transcribe(bench: Bench, output: Path, device: str, precision: str, flags: Sequence[str]) -> Rows:
    model, clips = bench.whisper("turbo"), bench.few_clips()
    options = ["--device", device, "--precision", precision, "--language", bench.size.language]
    command("transcribe", model, clips, "--output", output, *options, *flags)
    return read_rows(output)


def _on_cpu(bench: Bench, flags: Sequence[str]) -> Rows:
    """Times change no text, so one greedy search serves with and without them."""
    name, flags = ("beam.jsonl", _BEAM) if flags == _BEAM else ("greedy.jsonl", _TIMED)
    return read_rows(bench.made(name, lambda path: _transcribe(bench, path, "cpu", "fp32", flags)))


class _Reader:
    """The model on the CPU in fp32, with its encoder's output for each clip."""

    def __init__(self, bench: Bench) -> None:
        self._model: Model = nemo_like.load(bench.whisper("turbo"), device="cpu")
        paths = [bench.clips().with_name(row["audio_filepath"]) for row in read_rows(bench.few_clips())]

        def write(path: Path) -> None:
            with decoding(self._model, "fp32"):
                encoded = encode(self._model, [soundfile.read(p, dtype="float32")[0] for p in paths], None)
            torch.save([one.frames for one in encoded], path)

        self._frames = torch.load(bench.made("encoded.pt", write), weights_only=True)
        tokenizer = self._model.tokenizer
        self._ids = {tokenizer.bytes_of(token): token for token in range(tokenizer.eos_id)}

    @torch.no_grad()
    def shortfall(self, clip: int, text: str) -> float:
        """The most that a token of `text`, or its end, is behind the likeliest for that clip, in nats."""
        model, frames = self._model, self._frames[clip]
        tokens = [self._ids.get(f" {word}".encode()) for word in text.split()]
        if None in tokens:
            return math.inf
        decoder = model.network.decoder
        prompt = model.prompt.encode(model.prompt.resolve({"source_lang": model.prompt.languages[0]}))
        cross = decoder.cross_cache(frames[None], torch.tensor([len(frames)]))
        logits = decoder.logits(decoder(torch.tensor([prompt + tokens]), cross)[0, len(prompt) - 1 :])
        chosen = logits.gather(1, torch.tensor([*tokens, model.tokenizer.eos_id])[:, None])
        return float((logits.amax(dim=1, keepdim=True) - chosen).max())


def _words(rows: Rows) -> Rows:
    return [word for row in rows for segment in row["segments"] for word in segment["words"]]


def _compare_times(precision: str, found: Rows, expected: Rows) -> Iterator[Figure]:
    """A word's time follows its place in the text, so it can be compared even where the words differ."""
    pairs = list(zip(_words(found), _words(expected), strict=True))
    shift = fmean(abs(ours[edge] - cpu[edge]) for ours, cpu in pairs for edge in ("start", "end"))
    is_exact = precision == "fp32"
    limit = _MAX_SHIFT_SECONDS if is_exact else 2 * _MAX_SHIFT_SECONDS
    yield Figure(f"{precision}: mean shift of the words' times, s", shift, at_most=limit)
    if is_exact:
        gap = max(abs(ours["confidence"] - cpu["confidence"]) for ours, cpu in pairs)
        yield Figure("fp32: largest change in a confidence", gap, at_most=_MAX_CONFIDENCE_GAP)


def _compare(bench: Bench, out: Path, flags: Sequence[str], precisions: Sequence[str]) -> Iterator[Figure]:
    # By default torch lets a card convolve fp32 in TF32, which would be enough to turn a near-tie.
    torch.backends.cudnn.allow_tf32 = False
    out.mkdir()
    expected, reader = _on_cpu(bench, flags), _Reader(bench)
    limit = _MAX_SHORTFALL_OF_A_BEAM if flags == _BEAM else _MAX_SHORTFALL
    for precision in precisions:
        found = _transcribe(bench, out / f"{precision}.jsonl", str(bench.device), precision, flags)
        texts = [row["pred_text"] for row in found]
        if precision == "fp32":
            num_wrong = sum(text != row["pred_text"] for text, row in zip(texts, expected, strict=True))
            yield Figure("fp32: texts unlike the CPU's", num_wrong, at_most=0)
        else:
            worst = max(reader.shortfall(clip, text) for clip, text in enumerate(texts))
            yield Figure(f"{precision}: most behind the CPU's choice, nats", worst, at_most=limit)
        if flags == _TIMED:
            yield from _compare_times(precision, found, expected)
    wrong = max(reader.shortfall(clip - 1, row["pred_text"]) for clip, row in enumerate(expected))
    yield Figure("the same with another clip's audio, nats", wrong, at_least=limit)


def greedy(bench: Bench, out: Path) -> Iterator[Figure]:
    return _compare(bench, out, (), ("fp32", *bench.half_precisions))


def beam(bench: Bench, out: Path) -> Iterator[Figure]:
    return _compare(bench, out, _BEAM, ("fp32", bench.half_precisions[0]))


def timed(bench: Bench, out: Path) -> Iterator[Figure]:
    return _compare(bench, out, _TIMED, ("fp32", bench.half_precisions[0]))


def compiled(bench: Bench, out: Path) -> Iterator[Figure]:
    if not bench.has_card:
        # The graphs are traced and run as they are. Building C++ kernels would tell nothing about a card's.
        torch.compiler.set_stance(force_backend="eager")
    return _compare(bench, out, ("--compile",), bench.half_precisions[:1])
