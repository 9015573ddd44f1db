"""A model as one value: its network, tokenizer and prompt format. And an adapter, which changes a model."""

import dataclasses
import hashlib
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.errors import InputError
from nemo_like.nn.lora import adapted_layers, merged_weights
from nemo_like.nn.network import EncoderDecoder
from nemo_like.text.prompt import PromptFormat
from nemo_like.text.tokenizer import Tokenizer

# The decoder's tensors that have a row for each token.
VOCABULARY_TABLES = ("embedding", "output_weight", "output_bias")


@dataclass(frozen=True)
class SearchRules:
    """How a family's own search ranks and limits hypotheses. The defaults are Whisper's."""

    # Whether the beam that wins is the likeliest for each token, rather than as a whole.
    per_token: bool = True
    # How many more tokens than encoder frames the prompt and text may have. None is no limit.
    token_allowance: int | None = None


@dataclass(frozen=True)
class Attachment:
    """A file that travels with a model unread: `path` itself, or a member of the archive there."""

    path: Path
    member: str | None = None

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], int]]:
        """The content and its size."""
        if not self.path.is_file():
            raise InputError(
                f"{self.path} held a part of this model that is copied when it is saved, and is gone. "
                "Put it back."
            )
        if self.member is None:
            with self.path.open("rb") as file:
                yield file, self.path.stat().st_size
            return
        with tarfile.open(self.path) as archive:
            content = archive.extractfile(self.member)
            assert content is not None
            yield content, archive.getmember(self.member).size


@dataclass(eq=False, repr=False)
class Model:
    """A network, with the tokenizer, the prompt format and the decoding settings that it was trained for."""

    network: EncoderDecoder
    tokenizer: Tokenizer
    prompt: PromptFormat
    # The window to decode with. Stock weights loop on `fit`.
    window: str = "full"
    suppressed_tokens: list[int] = field(default_factory=list)
    suppressed_first_tokens: list[int] = field(default_factory=list)
    search: SearchRules = field(default_factory=SearchRules)
    attachments: dict[str, Attachment] = field(default_factory=dict)
    # Plain values that only an export needs, such as Whisper's alignment heads.
    extras: dict[str, Any] = field(default_factory=dict)
    # The rest are not saved. This is the path or Hub id that it was loaded from.
    origin: str | None = None
    # If languages were added since it was loaded: each token's former row, or None for a new one.
    kept_rows: list[int | None] | None = None
    # The codes of those languages, of which it knows nothing yet.
    new_languages: tuple[str, ...] = ()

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

    def digest(self, *, with_vocabulary: bool = True) -> str:
        """A hash of the start of every parameter. Any training changes it, and it is quick to make."""
        digest, left_out = hashlib.sha256(), [f"decoder.{name}" for name in VOCABULARY_TABLES]
        for name, tensor in self.network.named_parameters():
            if with_vocabulary or name not in left_out:
                digest.update(tensor.detach().flatten()[:1024].float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def max_new_tokens(self, num_samples: int, prompt_length: int, beam: int) -> int:
        """The most tokens that a search may write for a clip."""
        frames, allowance = self.network.encoder.num_outputs(num_samples), self.search.token_allowance
        if frames is None or allowance is None:
            return self.max_tokens
        # As in NeMo, where a beam takes one step more, except that a long context leaves room for the text.
        return frames + max(allowance - prompt_length, 0) + (beam > 1)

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
        encoder = type(self.network.encoder).__name__
        return f"{type(self).__name__}({encoder}, {size}, window={self.window}, {self.device})"


@dataclass(frozen=True)
class Adapter:
    """LoRA weights, apart from the base model that they were trained on and are merged into."""

    # What `load` finds the base model by, and its digest, which an adapter from PEFT lacks.
    base: str
    base_digest: str | None
    scale: float
    # Each layer's `lora_down` and `lora_up`.
    layers: dict[str, Tensor]
    # With added languages: each token's row in the base model's tables, the rows trained, and their values.
    kept_rows: list[int | None] | None = None
    rows: list[int] = field(default_factory=list)
    tables: dict[str, Tensor] = field(default_factory=dict)

    def changed_tables(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tables of `weights` that have trained rows, which they must already have room for."""
        for table, values in self.tables.items():
            changed = weights[f"decoder.{table}"].clone()
            changed[self.rows] = values
            yield f"decoder.{table}", changed

    def changes(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each of `weights` that the adapter changes, with its new value."""
        yield from merged_weights(weights, self.layers, self.scale)
        yield from self.changed_tables(weights)

    def merged_into(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`weights` with the adapter applied. The tensors that it does not change are not copied."""
        return dict(weights) | dict(self.changes(weights))

    def _misfit(self, base: Model) -> str | None:
        if self.base_digest not in (None, base.digest(with_vocabulary=False)):
            return "its weights differ"
        weights = base.network.state_dict()
        for layer, down, up in adapted_layers(self.layers):
            weight = weights.get(f"{layer}.weight")
            if weight is None or weight.shape != (len(up), *down.shape[1:]):
                return f"it has no {layer} of that size"
        return None

    def weights_over(self, base: Model) -> dict[str, Tensor]:
        """The whole weights of the adapted model. Raises InputError if `base` is another model."""
        if reason := self._misfit(base):
            raise InputError(
                f"the adapter is for another base model than {base.origin}: {reason}. "
                f"Give it the one that it was trained on, which was {self.base}."
            )
        weights = base.network.state_dict()
        if self.kept_rows is not None:
            rows = [row or 0 for row in self.kept_rows]
            weights |= {f"decoder.{table}": weights[f"decoder.{table}"][rows] for table in self.tables}
        return self.merged_into(weights)

    def blended(self, alpha: float, start: Model) -> Self:
        """The adapter that gives `start` the fraction `alpha` of what this one has learnt."""
        tables = {
            name: getattr(start.network.decoder, name).detach()[self.rows].lerp(values, alpha)
            for name, values in self.tables.items()
        }
        return dataclasses.replace(self, scale=self.scale * alpha, tables=tables)

    def plain_values(self) -> dict[str, Any]:
        """The fields that are not tensors, as a checkpoint and an adapter's folder store them."""
        return {name: value for name, value in vars(self).items() if name not in ("layers", "tables")}
