"""The pre-norm Transformer text decoder, with its output tied to the token embedding."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.cache import CrossCache, SelfCache
from nemo_like.nn.layers import Attention, FeedForward, key_mask


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    num_heads: int
    num_layers: int
    inner_width: int
    max_positions: int = 448


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.self_attention_norm = nn.LayerNorm(config.width)
        self.self_attention = Attention(config.width, config.num_heads)
        self.cross_attention_norm = nn.LayerNorm(config.width)
        self.cross_attention = Attention(config.width, config.num_heads)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config.width, config.inner_width)

    def forward(self, x: Tensor, cross: CrossCache, cache: SelfCache | None, mask: Tensor | None) -> Tensor:
        normed = self.self_attention_norm(x)
        keys, values = self.self_attention.project(normed)
        if cache is not None:
            keys, values = cache.write(self.index, keys, values)
        x = x + self.self_attention(normed, keys, values, mask, causal=cache is None)

        # A clip's beams are neighbouring rows. Laid along time, they query one copy of its keys.
        keys, values = cross.keys[self.index], cross.values[self.index]
        by_clip = self.cross_attention_norm(x).reshape(len(keys), -1, x.shape[-1])
        x = x + self.cross_attention(by_clip, keys, values, cross.mask).reshape(x.shape)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.positions = nn.Parameter(torch.empty(config.max_positions, config.width))
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))
        self.norm = nn.LayerNorm(config.width)

    def listen(self, encoded: Tensor, lengths: Tensor) -> CrossCache:
        """Projects the encoder's output (clips, frames, width) for every layer, once."""
        keys, values = [], []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            key, value = layer.cross_attention.project(encoded)
            keys.append(key.contiguous())
            values.append(value.contiguous())
        return CrossCache(keys, values, key_mask(lengths, encoded.shape[1]))

    def forward(self, tokens: Tensor, cross: CrossCache, cache: SelfCache | None = None) -> Tensor:
        """(rows, time) -> (rows, time, width). With a cache, `tokens` follow those already in it."""
        if cache is None:
            positions, mask = torch.arange(tokens.shape[1], device=tokens.device), None
        else:
            positions, mask = cache.positions_and_mask(tokens.shape[1])
        x = F.embedding(tokens, self.embedding) + F.embedding(positions, self.positions)
        for layer in self.layers:
            x = layer(x, cross, cache, mask)
        if cache is not None:
            cache.length += tokens.shape[1]
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., width) -> (..., vocabulary) in fp32. The costliest product: pass only what is needed."""
        return F.linear(hidden, self.embedding).float()
