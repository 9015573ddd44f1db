"""Two forms of attention that beat torch's fused kernel on an x86 processor.

`attend_by_heads` is for the encoder, and `Int8CrossCache` for the decoder's attention to the audio.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.nn.attention import attend, length_mask, round_up
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder, DecoderLayer

# Takes `x` and `weight`, and gives `x @ weight.T`.
_Linear = Callable[[Tensor, Tensor], Tensor]

# With fewer positions, making a kernel for each new length costs more than `attend_by_heads` saves.
MIN_POSITIONS_BY_HEADS = 500
_BITS_PER_NAT = math.log2(math.e)
# So many queries' scores stay in a core's cache.
_QUERY_BLOCK = 500
# bf16 spans 2^-126 to 2^127, so this leaves room for the values. Whisper's totals stay near 2^80 or below.
_SAFE_TOTAL = 2.0**100
# Softmax sums whole vectors in the same order however many masked frames follow, so a batch changes nothing.
_FRAME_STEP = 32
# Each query reads the tables anew. For more than this many, a matrix product is faster.
_MAX_QUERIES = 8
# A row of a table ends in its step and its least value, as two fp32 numbers.
_SCALE_BYTES = 8


def attend_by_heads(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, linear: _Linear = F.linear
) -> Tensor:
    """`attend` as plain products, which have faster kernels. A mask is (batch, 1, 1, keys). No gradients.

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
            inputs = queries[row, head], keys[row, head], values[row, head], own_mask, linear
            sums = _weighted_sums(*inputs, shift=False)
            least, most = map(float, sums[:, -1].aminmax())
            if not 1 / _SAFE_TOTAL < least <= most < _SAFE_TOTAL:
                sums = _weighted_sums(*inputs, shift=True)
            torch.div(sums[:, :-1], sums[:, -1:], out=mixed[row, head])
    return mixed


def _weighted_sums(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, linear: _Linear, shift: bool
) -> Tensor:
    """One head's values, weighted by two to the power of the scores. `shift` makes the largest weight one."""
    sums = []
    for block in queries.split(_QUERY_BLOCK):
        scores = linear(block, keys)
        if mask is not None:
            scores += mask
        if shift:
            scores -= scores.amax(dim=1, keepdim=True)
        sums.append(linear(scores.exp2_(), values.T))
    return torch.cat(sums)


def has_int8_tables() -> bool:
    """Whether torch has the kernels of `Int8CrossCache`. They lie among operations that it is retiring."""
    names = ("prepack", "unpack", "rowwise_offsets")
    return all(hasattr(torch.ops.quantized, f"embedding_bag_byte_{name}") for name in names)


class Int8CrossCache(CrossCache):
    """The audio's keys and values in one byte each, as most of a batch's memory is theirs.

    A step's cross-attention does little but read them, so fewer bytes also take less time. Both of its
    products are weighted sums of a table's rows, which torch's embedding kernels make. Each row has a scale
    of its own: a row of keys is one feature in all frames, and a row of values is one head in one frame.

    Beside a cache in fp32, it saves whisper-tiny about a tenth of the time of a command on 61 clips, and a
    sixth of the memory. Its rounding moves the predictions by under a hundredth of the layers' own.

    `keys` and `values` are the bare bytes, for all the clips that it was made with.
    """

    def __init__(self, decoder: Decoder, encoded: Sequence[Tensor], bias: Tensor | None = None) -> None:
        """Projects each clip's (frames, width) alone, so that no work goes on padding.

        `bias` is that of `Decoder.cross_cache`.
        """
        lengths = torch.tensor([len(frames) for frames in encoded])
        size, heads = round_up(int(lengths.max()), _FRAME_STEP), decoder.config.num_heads
        clips, width = len(encoded), decoder.config.width // heads
        self._key_tables, self._value_tables = (
            [
                torch.zeros(clips, heads, rows, columns + _SCALE_BYTES, dtype=torch.uint8)
                for _ in decoder.layers
            ]
            for rows, columns in ((width, size), (size, width))
        )

        for clip in range(clips):
            for index, layer in enumerate(decoder.layers):
                assert isinstance(layer, DecoderLayer)
                keys, values = layer.cross_attention.project_kv(encoded[clip][None])
                _pack(keys[0].mT, self._key_tables[index][clip])
                _pack(values[0], self._value_tables[index][clip])
        mask = torch.where(length_mask(lengths, size), 0.0, -torch.inf)
        if bias is not None:
            mask[:, : bias.shape[1]] = bias
        bare_keys = [table[..., :size].mT for table in self._key_tables]
        super().__init__(bare_keys, [table[..., :width] for table in self._value_tables], mask[:, None, None])
        # Where in the tables each clip that is left lies.
        self._clips = torch.arange(clips, dtype=torch.int32)
        # By the shape of the weights: the rows that they are for, and where each sum starts among those.
        self._bags: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def num_clips(self) -> int:
        return len(self._clips)

    def clip_keys(self, layer: int, place: int) -> Tensor:
        return _unpack(self._key_tables[layer][int(self._clips[place])]).mT

    def select(self, order: Tensor) -> None:
        assert self.mask is not None
        self._clips, self.mask, self._bags = self._clips[order], self.mask[order], {}

    def _product(self, weights: Tensor, table: Tensor) -> Tensor:
        """(clips, heads, time, rows) @ the clips' (heads, rows, columns) in `table`, in fp32."""
        _, heads, _, rows = shape = weights.shape
        if shape not in self._bags:
            within_clip = torch.arange(heads * rows, dtype=torch.int32).view(heads, 1, rows)
            index = (self._clips[:, None, None, None] * (heads * rows) + within_clip).expand(shape).flatten()
            self._bags[shape] = index, torch.arange(0, len(index), rows, dtype=torch.int32)
        sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            table.flatten(0, 2), *self._bags[shape], per_sample_weights=weights.contiguous().view(-1)
        )
        return sums.view(*shape[:3], -1)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        assert self.mask is not None
        keys, values = self._key_tables[layer], self._value_tables[layer]
        if queries.shape[2] <= _MAX_QUERIES:
            scores = self._product(queries * queries.shape[-1] ** -0.5, keys).add_(self.mask)
            return self._product(scores.softmax(dim=-1), values)
        # A clip at a time, or the fp32 copies would outweigh the cache.
        mixed = [
            attend(
                own[None], _unpack(keys[clip]).mT.contiguous()[None], _unpack(values[clip])[None], mask[None]
            )
            for clip, own, mask in zip(self._clips.tolist(), queries, self.mask, strict=True)
        ]
        return torch.cat(mixed)


def _pack(numbers: Tensor, table: Tensor) -> None:
    """Rounds (heads, rows, columns) into a corner of `table`, whose rows each end in their scale."""
    _, rows, columns = numbers.shape
    packed = torch.ops.quantized.embedding_bag_byte_prepack(numbers.contiguous())
    table[:, :rows, :columns], table[:, :rows, -_SCALE_BYTES:] = packed.split([columns, _SCALE_BYTES], dim=-1)


def _unpack(table: Tensor) -> Tensor:
    return torch.ops.quantized.embedding_bag_byte_unpack(table)
