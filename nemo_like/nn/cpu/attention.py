"""Two forms of attention that beat torch's fused kernel beside int8 layers on an x86 processor.

`attend_by_heads` is for the encoder, and `HalfCrossCache` for the decoder's attention to the audio.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.nn.attention import length_mask, round_up
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder, DecoderLayer
from nemo_like.nn.encoder import Mapper

_BITS_PER_NAT = math.log2(math.e)
# So many queries' scores stay in a core's cache.
_QUERY_BLOCK = 500
# bf16 spans 2^-126 to 2^127, so this leaves room for the values. Whisper's totals stay near 2^80 or below.
_SAFE_TOTAL = 2.0**100
# Softmax sums whole vectors in the same order however many masked frames follow, so a batch changes nothing.
_FRAME_STEP = 32
# Each query reads the tables anew. For more than this many, a matrix product is faster.
_MAX_QUERIES = 8


def attend_by_heads(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """`attend` as plain products, which gain more from bf16. A mask is (batch, 1, 1, keys). No gradients.

    Of softmax's three passes over the scores, only the power is left. A column of ones beside the values
    gives the weights' total, and the shift that guards against overflow is made only if that total asks.
    """
    batch, heads, time, width = queries.shape
    mixed = queries.new_empty(batch, time, heads, width).transpose(1, 2)
    queries, values = queries * (_BITS_PER_NAT * width**-0.5), F.pad(values, (0, 1), value=1.0)
    if mask is not None:
        mask = mask * _BITS_PER_NAT if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    for row in range(batch):
        own_mask = None if mask is None else mask[row, 0].to(queries.dtype)
        for head in range(heads):
            inputs = queries[row, head], keys[row, head], values[row, head], own_mask
            sums = _weighted_sums(*inputs, shift=False)
            least, most = map(float, sums[:, -1].aminmax())
            if not 1 / _SAFE_TOTAL < least <= most < _SAFE_TOTAL:
                sums = _weighted_sums(*inputs, shift=True)
            torch.div(sums[:, :-1], sums[:, -1:], out=mixed[row, head])
    return mixed


def _weighted_sums(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, shift: bool) -> Tensor:
    """One head's values, weighted by two to the power of the scores. `shift` makes the largest weight one."""
    sums = []
    for block in queries.split(_QUERY_BLOCK):
        scores = block @ keys.T
        if mask is not None:
            scores += mask
        if shift:
            scores -= scores.amax(dim=1, keepdim=True)
        sums.append(scores.exp2_() @ values)
    return torch.cat(sums)


class HalfCrossCache(CrossCache):
    """The audio's keys and values in fp16.

    A step's cross-attention does little but read them, so half the bytes take half the time. torch's kernel
    is slow in fp16, but both of its products are weighted sums of rows, which `embedding_bag` makes quickly.
    """

    def __init__(
        self, decoder: Decoder, encoded: Sequence[Tensor], bias: Tensor | None = None, map_clips: Mapper = map
    ) -> None:
        """Projects each clip's (frames, width) alone, so that no work goes on padding.

        `bias` is that of `Decoder.cross_cache`.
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
                for table, own in zip(tables, layer.cross_attention.project_kv(frames[None]), strict=True):
                    table[row, :, : len(frames)], table[row, :, len(frames) :] = own[0].half(), 0.0

        list(map_clips(fill, range(clips)))
        mask = torch.where(length_mask(lengths, size), 0.0, -torch.inf)
        if bias is not None:
            mask[:, : bias.shape[1]] = bias
        super().__init__(keys, values, mask[:, None, None])
        # For each size of table: the shape of the last weights, and the rows that they were for.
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
