"""The audio's keys and values in fp16, for x86 processors.

A step's cross-attention does little but read them, so half the bytes take half the time. torch's attention
is slow in fp16 there, but both of its products are weighted sums of rows, as `embedding_bag` makes them.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.nn.attention import length_mask, round_up
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder, DecoderLayer

# Softmax sums whole vectors in the same order however many masked frames follow, so a batch changes nothing.
_FRAME_STEP = 32
# Each query reads the tables anew. For more than this many, a matrix product is faster.
_MAX_QUERIES = 8


class HalfCrossCache(CrossCache):
    def __init__(
        self, decoder: Decoder, encoded: Sequence[Tensor], each: Callable[..., Iterable[None]] = map
    ) -> None:
        """Projects each clip's frames (frames, width) alone, so that no work goes on padding.

        `each` maps a function over the clips' numbers, in any order.
        """
        lengths = torch.tensor([len(frames) for frames in encoded])
        size, heads = round_up(int(lengths.max()), _FRAME_STEP), decoder.config.num_heads
        clips, width = len(encoded), decoder.config.width // heads
        keys = [torch.empty(clips, heads, width, size, dtype=torch.half).mT for _ in decoder.layers]
        values = [torch.empty(clips, heads, size, width, dtype=torch.half) for _ in decoder.layers]

        def fill(row: int) -> None:
            frames = encoded[row]
            for layer, *tables in zip(decoder.layers, keys, values, strict=True):
                assert isinstance(layer, DecoderLayer)
                for table, own in zip(tables, layer.cross_attention.project(frames[None]), strict=True):
                    table[row, :, : len(frames)], table[row, :, len(frames) :] = own[0].half(), 0.0

        list(each(fill, range(clips)))
        super().__init__(
            keys, values, torch.where(length_mask(lengths, size), 0.0, -torch.inf)[:, None, None]
        )
        self._bags: dict[int, tuple[torch.Size, Tensor]] = {}

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def _product(self, weights: Tensor, table: Tensor) -> Tensor:
        """(clips, heads, time, rows) @ (clips, heads, rows, columns), summed in fp32."""
        clips, heads, _, rows = shape = weights.shape
        if rows not in self._bags or self._bags[rows][0] != shape:
            index = torch.arange(clips * heads * rows, dtype=torch.int32).view(clips, heads, 1, rows)
            self._bags[rows] = shape, index.expand(shape).reshape(-1, rows)
        sums = F.embedding_bag(
            self._bags[rows][1],
            table.flatten(0, 2),
            mode="sum",
            per_sample_weights=weights.half().reshape(-1, rows),
        )
        return sums.view(*shape[:3], -1)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        keys, values = self.keys[layer], self.values[layer]
        assert self.mask is not None
        if queries.shape[2] > _MAX_QUERIES:
            # A clip at a time, or the fp32 copies would outweigh the cache.
            clips = zip(*(tensor.split(1) for tensor in (queries, keys, values, self.mask)), strict=True)
            attend = F.scaled_dot_product_attention
            return torch.cat([attend(q, k.contiguous().float(), v.float(), mask) for q, k, v, mask in clips])
        scores = self._product(queries * queries.shape[-1] ** -0.5, keys.mT).float().add_(self.mask)
        return self._product(scores.softmax(dim=-1), values).float()
