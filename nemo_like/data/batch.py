"""The tensors of one batch, under NeMo's names."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from lhotse import CutSet
from torch import Tensor

from nemo_like.errors import Problem


@dataclass
class PromptedAudioToTextMiniBatch:
    """Tokens are padded on the right. Whisper's pad token is its end token, so mask by length.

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
