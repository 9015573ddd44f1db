"""A network, its tokenizer and its prompt format, as one value."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.nn.network import EncoderDecoder
from nemo_like.text.protocols import PromptFormat, Tokenizer


@dataclass(eq=False, repr=False)
class Model:
    network: EncoderDecoder
    tokenizer: Tokenizer
    prompt: PromptFormat
    # The window to decode with. Stock weights loop on `fit`.
    window: str = "full"
    suppressed_tokens: list[int] = field(default_factory=list)
    suppressed_first_tokens: list[int] = field(default_factory=list)
    # Plain values that only an export needs, such as Whisper's alignment heads.
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.network.decoder.embedding.device

    @property
    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    @property
    def max_seconds(self) -> float:
        return self.network.encoder.max_samples / SAMPLE_RATE

    @property
    def max_tokens(self) -> int:
        """The longest sequence: prompt, text and end token together."""
        return self.network.decoder.config.max_positions

    def allow_tokens_of(self, answers: Iterable[list[int]]) -> None:
        """Stops suppressing what the training text uses, or the model could never write it."""
        tokens, first_tokens = set(), set()
        for answer in answers:
            tokens.update(answer)
            first_tokens.update(answer[:1])
        self.suppressed_tokens = [token for token in self.suppressed_tokens if token not in tokens]
        self.suppressed_first_tokens = [
            token for token in self.suppressed_first_tokens if token not in first_tokens
        ]

    def __repr__(self) -> str:
        size = f"{self.num_parameters:,} parameters"
        return f"{type(self).__name__}({self.prompt.name}, {size}, window={self.window}, {self.device})"
