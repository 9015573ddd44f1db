"""The one decoding path: clips are chunked, batched by length, searched and merged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from nemo_like.audio.chunking import plan_chunks
from nemo_like.data.dataset import collate
from nemo_like.data.screening import require_decodable
from nemo_like.decoding.filters import suppress
from nemo_like.decoding.search import Hypothesis, likeliest_next, search
from nemo_like.errors import InputError, Problem, require_at_least, require_choice
from nemo_like.inference.devices import PRECISIONS, decoding_autocast
from nemo_like.model import Model
from nemo_like.nn.cache import CrossCache
from nemo_like.progress import Progress
from nemo_like.text.merging import merge_texts
from nemo_like.text.protocols import Slots

_MAX_BEAM = 64


@dataclass(frozen=True)
class Transcript:
    text: str
    # The language spoken, as given or as detected.
    language: str
    # Whether the model ran into its token limit, which usually means that it looped.
    truncated: bool


@dataclass(frozen=True)
class DecodeOptions:
    beam: int = 1
    batch_size: int | None = None
    precision: str = "auto"
    # None is the model's own.
    window: str | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= _MAX_BEAM:
            raise InputError(f"beam cannot be {self.beam}. Give a number from 1 to {_MAX_BEAM}.")
        require_at_least("The batch size", self.batch_size, 1)
        require_choice("precision", self.precision, PRECISIONS)


@dataclass(frozen=True)
class Clip:
    """Audio is loaded only when its batch is near, so memory does not grow with the number of clips."""

    where: str
    duration: float
    load: Callable[[], np.ndarray]
    slots: Slots


@dataclass
class _Job:
    index: int
    slots: Slots
    num_chunks: int
    hypotheses: list[Hypothesis] = field(default_factory=list)


_Window = tuple[_Job, np.ndarray]


def default_batch_size(model: Model) -> int:
    # A large model's cross-attention keys take half a gigabyte for each full window.
    return 16 if model.num_parameters < 500_000_000 else 8


@contextmanager
def _decoding(model: Model, precision: str) -> Iterator[None]:
    was_training = model.network.training
    model.network.eval()
    try:
        with torch.no_grad(), decoding_autocast(precision, model.device):
            yield
    finally:
        model.network.train(was_training)


def _listen(model: Model, audio: Sequence[np.ndarray], window: str | None) -> CrossCache:
    samples, lengths = collate(audio, 0.0, torch.float32)
    return model.network.listen(samples.to(model.device), lengths.to(model.device), window or model.window)


def _detect(model: Model, cross: CrossCache) -> list[str]:
    probe = model.prompt.language_probe
    assert probe is not None, "a format that cannot detect a language resolves one or refuses the row"
    codes = list(probe.tokens)
    choices = likeliest_next(model.network.decoder, cross, probe.prefix, list(probe.tokens.values()))
    return [codes[choice] for choice in choices]


def detect_languages(model: Model, audio: Sequence[np.ndarray]) -> list[str]:
    """From the start of each clip."""
    with _decoding(model, "auto"):
        starts = [samples[: model.network.encoder.max_samples] for samples in audio]
        return [code for samples in starts for code in _detect(model, _listen(model, [samples], None))]


def requested_slots(model: Model, language: str | None, target_language: str | None, slots: Slots) -> Slots:
    """What flags or keywords ask of every clip, checked before any is decoded."""
    requested = {"source_lang": language, "target_lang": target_language}
    for name, value in slots.items():
        name = "task" if name == "taskname" else name
        require_choice(
            "A prompt slot of this model", name, ("source_lang", "target_lang", *model.prompt.slots)
        )
        requested[name] = value
    resolved = model.prompt.resolve(requested)
    if model.prompt.language_probe and requested["source_lang"] is None and resolved["source_lang"]:
        raise InputError(
            f"This model cannot translate into {resolved['target_lang']}. "
            "If that is spoken, set --language instead."
        )
    return requested


def _decode(model: Model, windows: Sequence[_Window], options: DecodeOptions) -> None:
    jobs = [job for job, _ in windows]
    cross = _listen(model, [samples for _, samples in windows], options.window)
    if any(job.slots["source_lang"] is None for job in jobs):
        # A clip's chunks come in order, so its first one decides for all, whatever the batch size.
        for job, language in zip(jobs, _detect(model, cross), strict=True):
            if job.slots["source_lang"] is None:
                job.slots = model.prompt.resolve({**job.slots, "source_lang": language})
    prompts = [model.prompt.encode(job.slots) for job in jobs]
    hypotheses = search(
        model.network.decoder,
        cross,
        prompts,
        eos_id=model.tokenizer.eos_id,
        pad_id=model.tokenizer.pad_id,
        beam=options.beam,
        per_token=model.search.per_token,
        max_new_tokens=[
            model.max_new_tokens(len(samples), len(prompt), options.beam)
            for (_, samples), prompt in zip(windows, prompts, strict=True)
        ],
        filters=[
            suppress(model.suppressed_tokens, model.device),
            suppress(model.suppressed_first_tokens, model.device, only_first=True),
        ],
    )
    for job, hypothesis in zip(jobs, hypotheses, strict=True):
        job.hypotheses.append(hypothesis)


def transcribe_clips(
    model: Model, clips: Sequence[Clip], options: DecodeOptions, *, stage: str | None = None
) -> list[Transcript | Problem]:
    """A result for each clip, in order. `stage` names a progress bar."""
    batch_size = options.batch_size or default_batch_size(model)
    results: dict[int, Transcript | Problem] = {}
    waiting: list[_Window] = []

    def decode_next_batch() -> None:
        batch, waiting[:batch_size] = waiting[:batch_size], []
        _decode(model, batch, options)
        num_before = len(results)
        for job, _ in batch:
            if len(job.hypotheses) == job.num_chunks and job.index not in results:
                text = merge_texts(model.tokenizer.decode(hypothesis.tokens) for hypothesis in job.hypotheses)
                truncated = any(hypothesis.truncated for hypothesis in job.hypotheses)
                results[job.index] = Transcript(text, job.slots["source_lang"], truncated)
        progress.advance(len(results) - num_before)

    with (
        Progress(stage or "", len(clips), enabled=bool(stage)) as progress,
        _decoding(model, options.precision),
    ):
        # Longest first, so that a lack of memory shows at once.
        for index in sorted(range(len(clips)), key=lambda index: -clips[index].duration):
            clip = clips[index]
            try:
                slots = require_decodable(model, clip.slots)
                audio = clip.load()
            except InputError as error:
                results[index] = Problem(clip.where, str(error))
                progress.advance()
                continue
            chunks = plan_chunks(len(audio), model.prompt.chunk_seconds)
            job = _Job(index, slots, len(chunks))
            waiting += [(job, audio[start:end]) for start, end in chunks]
            while len(waiting) >= batch_size:
                decode_next_batch()
        if waiting:
            decode_next_batch()
    return [results[index] for index in range(len(clips))]
