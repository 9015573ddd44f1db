"""The pre-norm Transformer text decoder, which every family shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.attention import Attention, FeedForward, key_mask, merge_heads, sinusoids
from nemo_like.nn.cache import CrossCache, SelfCache

# Is called with each layer's index and its cross-attention queries (clips, heads, time, head width).
QueryHook = Callable[[int, Tensor], None]


@dataclass(frozen=True)
class DecoderConfig:
    """The sizes and style of a decoder, which are saved with a model."""

    vocab_size: int
    width: int
    num_heads: int
    num_layers: int
    inner_width: int
    max_positions: int = 448
    dropout: float = 0.0
    # The defaults are Whisper's.
    activation: str = "gelu"
    key_bias: bool = False
    learned_positions: bool = True
    embedding_norm: bool = False
    output_bias: bool = False
    tied_output: bool = True


# Where Canary's decoder differs from Whisper's.
CANARY_STYLE: dict[str, Any] = {
    "activation": "relu",
    "key_bias": True,
    "learned_positions": False,
    "embedding_norm": True,
    "output_bias": True,
}


def fixed_positions(length: int, width: int) -> Tensor:
    """(length, width): the table of a decoder that does not learn its positions."""
    return sinusoids(torch.arange(length), width) / math.sqrt(width)


class DecoderLayer(nn.Module):
    """Causal self-attention, cross-attention to the audio, and a feed-forward layer."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.self_attention_norm = nn.LayerNorm(config.width)
        self.self_attention = Attention(config.width, config.num_heads, key_bias=config.key_bias)
        self.cross_attention_norm = nn.LayerNorm(config.width)
        self.cross_attention = Attention(config.width, config.num_heads, key_bias=config.key_bias)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config.width, config.inner_width, config.activation)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        cross: CrossCache,
        cache: SelfCache | None,
        mask: Tensor | None,
        on_queries: QueryHook | None = None,
    ) -> Tensor:
        """x: (rows, time, width). `mask` comes from the cache, and without one attention is causal."""
        queries, keys, values = self.self_attention.project_qkv(self.self_attention_norm(x))
        if cache is not None:
            keys, values = cache.write(self.index, keys, values)
        x = x + self.dropout(self.self_attention(queries, keys, values, mask, causal=cache is None))

        normed = self.cross_attention_norm(x)
        if cache is not None:
            # A clip's beams are neighbouring rows. Laid along time, they query one copy of its keys.
            normed = normed.reshape(cross.num_clips, -1, x.shape[-1])
        queries = self.cross_attention.project_q(normed)
        if on_queries is not None:
            on_queries(self.index, queries)
        attended = self.cross_attention.out(merge_heads(cross.attend(self.index, queries)))
        x = x + self.dropout(attended).reshape(x.shape)
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Decoder(nn.Module):
    """Predicts each next token from the earlier ones and the audio. Its caches are passed in."""

    positions: Tensor

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        if config.width % config.num_heads:
            raise ValueError("width must be a multiple of num_heads")
        self.config = config
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.width))
        positions = torch.empty(config.max_positions, config.width)
        self.positions = nn.Parameter(positions) if config.learned_positions else nn.Buffer(positions)
        self.embedding_norm = nn.LayerNorm(config.width) if config.embedding_norm else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))
        self.norm = nn.LayerNorm(config.width)
        self.output_weight = None if config.tied_output else nn.Parameter(torch.empty_like(self.embedding))
        self.output_bias = nn.Parameter(torch.zeros(config.vocab_size)) if config.output_bias else None

    @torch.no_grad()
    def initialize(self) -> None:
        """Fills the tables that are left empty for a checkpoint. Tokens and positions get the same scale."""
        self.positions.copy_(fixed_positions(*self.positions.shape))
        for table in (self.embedding, self.output_weight):
            if table is not None:
                table.normal_(std=self.config.width**-0.5)
        # A tied output would otherwise start out sure that each token repeats.
        self.norm.weight.fill_(0.5)

    def cross_cache(self, encoder_output: Tensor, lengths: Tensor, bias: Tensor | None = None) -> CrossCache:
        """Projects `encoder_output` (clips, frames, width) into every layer's keys and values, once.

        `bias` (clips, frames) is added to the scores, and masks the padding in place of `lengths` (clips,).
        """
        keys, values = [], []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            key, value = layer.cross_attention.project_kv(encoder_output)
            keys.append(key.contiguous())
            values.append(value.contiguous())
        mask = key_mask(lengths, encoder_output.shape[1]) if bias is None else bias[:, None, None]
        return CrossCache(keys, values, mask)

    def forward(
        self,
        tokens: Tensor,
        cross: CrossCache,
        cache: SelfCache | None = None,
        on_queries: QueryHook | None = None,
    ) -> Tensor:
        """(rows, time) -> (rows, time, width). With a cache, `tokens` follow those already in it."""
        if cache is None:
            positions, mask = torch.arange(tokens.shape[1], device=tokens.device), None
        else:
            positions, mask = cache.positions_and_mask(tokens.shape[1])
        x = F.embedding(tokens, self.embedding) + F.embedding(positions, self.positions)
        x = self.dropout(self.embedding_norm(x))
        for layer in self.layers:
            x = layer(x, cross, cache, mask, on_queries)
        if cache is not None:
            cache.advance(tokens.shape[1])
        return self.norm(x)

    @property
    def output_table(self) -> Tensor:
        """(vocabulary, width): the weight of the output layer, which may be the embedding."""
        return self.embedding if self.output_weight is None else self.output_weight

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., width) -> (..., vocabulary) in fp32. The costliest product: pass only what is needed."""
        return F.linear(hidden, self.output_table, self.output_bias).float()
