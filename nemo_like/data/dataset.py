"""Turns cuts into the tensors of a batch, under NeMo's names."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from lhotse import CutSet
from lhotse.cut import Cut
from torch import Tensor
from torch.utils.data import Dataset

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import plan_chunks
from nemo_like.data.cuts import (
    custom_fields,
    in_time_order,
    is_tokenized,
    slots_of,
    training_texts,
    where_is,
    without_audio_in_memory,
)
from nemo_like.data.loading import load_each
from nemo_like.errors import InputError, Problem
from nemo_like.logging import timed, warn
from nemo_like.text.prompt import TIMED_SLOT, PromptFormat
from nemo_like.text.tokenizer import Tokenizer


@dataclass
class PromptedAudioToTextMiniBatch:
    """The audio and the tokens of a batch of cuts. Each tensor is (rows, longest), and its `_lens` (rows,).

    Tokens are padded on the right. Whisper's pad token is its end token, so mask by length.
    With chunking, `audio` and `prompt` have a row for each chunk, and the rest a row for each cut.
    """

    audio: Tensor  # (rows, samples), mono at 16 kHz
    audio_lens: Tensor
    transcript: Tensor  # the text alone
    transcript_lens: Tensor
    prompt: Tensor
    prompt_lens: Tensor
    prompted_transcript: Tensor  # prompt, text and end token
    prompted_transcript_lens: Tensor
    cuts: CutSet | None = None
    chunk_cut_index: Tensor | None = None  # for each chunk, the row of its cut
    chunk_offset: Tensor | None = None  # for each chunk, seconds from the start of its cut
    skipped: list[Problem] = field(default_factory=list)  # the cuts whose audio did not load
    seed: int | None = None  # for augmentation, from the batch's place in the stream

    def get_decoder_inputs_outputs(self) -> tuple[Tensor, Tensor]:
        """The decoder's input, and its targets: the same tokens, one step ahead."""
        return self.prompted_transcript[:, :-1], self.prompted_transcript[:, 1:]

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        tensors: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return dataclasses.replace(self, **tensors)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map_tensors(Tensor.pin_memory)


class PromptedAudioToTextLhotseDataset(Dataset):
    """A Lhotse dataset: `dataset[cuts]` loads and tokenises the cuts, and gives their batch.

    A cut whose audio does not load is left out, and listed in the batch's `skipped`. `enable_chunking`
    divides long cuts into overlapping chunks, and `cut_transforms` are Lhotse's, applied first.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: PromptFormat,
        enable_chunking: bool = False,
        cut_transforms: Sequence[Callable[[CutSet], CutSet]] = (),
    ) -> None:
        self.cut_transforms = cut_transforms
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.enable_chunking = enable_chunking
        self._warned: set[Problem] = set()

    def __getitem__(self, cuts: Iterable[Cut]) -> PromptedAudioToTextMiniBatch:
        for transform in self.cut_transforms:
            cuts = transform(cuts if isinstance(cuts, CutSet) else CutSet(list(cuts)))
        cuts = list(cuts)
        with timed("decode"):
            loaded = load_each(cuts)
        return self.batch_of(cuts, loaded)

    def batch_of(
        self, cuts: Sequence[Cut], loaded: Sequence[np.ndarray | InputError]
    ) -> PromptedAudioToTextMiniBatch:
        """The batch of cuts that are already `loaded`: as their samples, or as why they are left out."""
        kept, audio, tokens, skipped = [], [], [], []
        for cut, samples in zip(cuts, loaded, strict=True):
            if isinstance(samples, InputError):
                skipped.append(Problem(where_is(cut), str(samples)))
                continue
            audio.append(samples)
            try:
                with timed("tokenise"):
                    tokens.append(tokenize(cut, self.tokenizer, self.prompt))
            except InputError as error:
                raise InputError(f"{where_is(cut)}: {error}") from None
            kept.append(without_audio_in_memory(cut))
        for problem in skipped:
            if problem not in self._warned:
                self._warned.add(problem)
                warn(f"skipped {problem}")

        prompts = [item.prompt for item in tokens]
        chunk_cut_index = chunk_offset = None
        if self.enable_chunking:
            chunks = [
                (index, start, end)
                for index, samples in enumerate(audio)
                for start, end in plan_chunks(len(samples), self.prompt.chunk_seconds)
            ]
            audio = [audio[index][start:end] for index, start, end in chunks]
            prompts = [prompts[index] for index, _, _ in chunks]
            chunk_cut_index = torch.tensor([index for index, _, _ in chunks], dtype=torch.long)
            chunk_offset = torch.tensor([start / SAMPLE_RATE for _, start, _ in chunks], dtype=torch.float32)

        pad_id = self.tokenizer.pad_id
        return PromptedAudioToTextMiniBatch(
            *collate(audio, 0.0, torch.float32),
            *collate([item.transcript for item in tokens], pad_id, torch.long),
            *collate(prompts, pad_id, torch.long),
            *collate([item.prompted_transcript for item in tokens], pad_id, torch.long),
            cuts=CutSet.from_cuts(kept),
            chunk_cut_index=chunk_cut_index,
            chunk_offset=chunk_offset,
            skipped=skipped,
        )


@dataclass(frozen=True)
class Tokens:
    """The token ids of one cut: its prompt, its text, and both with the end token."""

    prompt: list[int]
    transcript: list[int]
    prompted_transcript: list[int]


def tokenize(cut: Cut, tokenizer: Tokenizer, prompt: PromptFormat) -> Tokens:
    """The cut's tokens: those that it brings, or else those of its slots and its text."""
    if is_tokenized(cut):
        fields = custom_fields(cut)
        names = ("context_ids", "answer_ids", "input_ids")
        try:
            return Tokens(*([int(token) for token in fields[name]] for name in names))
        except (TypeError, ValueError):
            raise InputError(f"{', '.join(names)} must be lists of token ids. Mend or remove them.") from None
    slots = prompt.resolve(slots_of(cut))
    prompt.require_language(slots)
    prompt_ids = prompt.encode(slots)
    supervisions = in_time_order(cut)
    # Otherwise the text is all in the target language, which may have been set over the supervisions' own.
    is_mixed = slots["source_lang"] == slots["target_lang"] and len({s.language for s in supervisions}) > 1
    transcript: list[int] = []
    latest = 0.0
    for supervision, text in zip(supervisions, training_texts(cut), strict=True):
        language = (is_mixed and supervision.language) or slots["target_lang"]
        ids = prompt.encode_text(text, language, slots)
        if ids and slots.get(TIMED_SLOT):
            # Times never go backwards, though cues may overlap.
            start = min(max(supervision.start, latest), cut.duration)
            latest = min(max(supervision.end, start), cut.duration)
            ids = [prompt.time_token(start), *ids, prompt.time_token(latest)]
        transcript += ids
    return Tokens(prompt_ids, transcript, [*prompt_ids, *transcript, tokenizer.eos_id])


def collate(rows: Sequence[Any], padding: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rows padded on the right (rows, longest), and their lengths."""
    lengths = [len(row) for row in rows]
    padded = torch.empty(len(rows), max(lengths, default=0), dtype=dtype, device="cpu")
    # After a copy by torch, its threads would spin on the cores that the next batch is decoded on.
    for line, row in zip(padded.numpy(), rows, strict=True):
        line[: len(row)], line[len(row) :] = row, padding
    return padded, torch.tensor(lengths, dtype=torch.long)
