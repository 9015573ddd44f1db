"""The keys and values that the decoder keeps between steps. They are passed in, so modules hold no state."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.nn.attention import attend


def _gather_in_place(tensors: list[Tensor], order: Tensor, length: int | None = None) -> list[Tensor]:
    """Makes row i hold row `order[i]`, copying only the rows that move and their first `length` slots."""
    moved = (order != torch.arange(len(order), device=order.device)).nonzero()[:, 0]
    if len(moved):
        sources = order[moved]
        for tensor in tensors:
            tensor[moved, :, :length] = tensor[sources, :, :length]
    return [tensor[: len(order)] for tensor in tensors]


def _visible(slots: Tensor, new: Tensor, padding: Tensor) -> Tensor:
    """(rows, 1, new, slots): each new token sees the slots from its row's padding up to its own."""
    # A padding slot sees itself, since a row that sees nothing is NaN in some kernels.
    first_visible = torch.minimum(padding[:, None], new)[:, None, :, None]
    return (slots >= first_visible) & (slots <= new[:, None])


@dataclass
class CrossCache:
    """Each layer's keys and values for the audio, (clips, heads, frames, head width). Beams share a row."""

    keys: list[Tensor]
    values: list[Tensor]
    # (clips, 1, 1, frames): true where attention is allowed, or added to the scores.
    mask: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the decoder should cache its own keys and values."""
        return self.keys[0].dtype

    @property
    def num_clips(self) -> int:
        return len(self.keys[0])

    def clip_keys(self, layer: int, place: int) -> Tensor:
        """One clip's (heads, frames, head width)."""
        return self.keys[layer][place]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """(clips, heads, time, head width) -> the same shape."""
        return attend(queries, self.keys[layer], self.values[layer], self.mask)

    def select(self, order: Tensor) -> None:
        """Keeps the clips `order` (clips,), in that order."""
        self.keys = _gather_in_place(self.keys, order)
        self.values = _gather_in_place(self.values, order)
        if self.mask is not None:
            self.mask = self.mask[order]


class SelfCache:
    """Keys and values for the text, (rows, heads, capacity, head width) for each layer. It grows when full.

    Prompts are padded on the left, so every row writes to the same slot. `padding` counts those slots.
    """

    def __init__(self, cross: CrossCache, padding: list[int], capacity: int) -> None:
        like = cross.keys[0]
        shape = (len(padding), like.shape[1], capacity, like.shape[3])
        self.keys = [like.new_empty(shape, dtype=cross.dtype) for _ in cross.keys]
        self.values = [like.new_empty(shape, dtype=cross.dtype) for _ in cross.keys]
        self.padding = torch.tensor(padding, device=like.device)
        self.is_padded = any(padding)
        self.length = 0

    def advance(self, num_new: int) -> None:
        self.length += num_new

    def positions_and_mask(self, num_new: int) -> tuple[Tensor, Tensor | None]:
        """For the next tokens: positions (rows, new), and the slots each may see (rows, 1, new, slots)."""
        slots = torch.arange(self.length + num_new, device=self.padding.device)
        new = slots[self.length :]
        positions = (new - self.padding[:, None]).clamp(min=0)
        if num_new == 1 and not self.is_padded:
            return positions, None
        return positions, _visible(slots, new, self.padding)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the new tokens' keys and values, and returns views of all so far."""
        end = self.length + keys.shape[2]
        if end > self.keys[layer].shape[2]:
            for tensors in (self.keys, self.values):
                tensors[layer] = F.pad(tensors[layer][:, :, : self.length], (0, 0, 0, 2 * end - self.length))
        self.keys[layer][:, :, self.length : end] = keys
        self.values[layer][:, :, self.length : end] = values
        return self.keys[layer][:, :, :end], self.values[layer][:, :, :end]

    def select(self, order: Tensor) -> None:
        """Keeps the rows `order` (rows,), in that order. A row may come more than once."""
        self.keys = _gather_in_place(self.keys, order, self.length)
        self.values = _gather_in_place(self.values, order, self.length)
        self.padding = self.padding[order]


class StaticCache(SelfCache):
    """A `SelfCache` whose shapes never change, so that a step can be compiled or replayed as a CUDA graph.

    Every step attends to all the slots, under a mask, and the count of tokens stays on the device.
    """

    def __init__(self, cross: CrossCache, padding: list[int], capacity: int, max_positions: int) -> None:
        super().__init__(cross, padding, capacity)
        self.slots = torch.arange(capacity, device=self.padding.device)
        self.num_filled = self.padding.new_zeros(1)
        self.max_positions = max_positions
        # A mask does not hide a NaN.
        for tensor in (*self.keys, *self.values):
            tensor.zero_()

    def reorder(self, sources: Tensor, length: int) -> None:
        """In place, gives row i the first `length` slots of row `sources[i]`, which has the same padding."""
        _gather_in_place([*self.keys, *self.values], sources, length)

    def repeat(self, rows: Tensor) -> None:
        """Keeps copies of these rows, at new addresses."""
        for tensors in (self.keys, self.values):
            for layer, tensor in enumerate(tensors):
                tensors[layer] = tensor[rows]
        self.padding = self.padding[rows]

    def advance(self, num_new: int) -> None:
        self.num_filled.add_(num_new)

    def positions_and_mask(self, num_new: int) -> tuple[Tensor, Tensor | None]:
        new = self.num_filled + self.slots[:num_new]
        # A row that has reached its limit goes on beside the others.
        positions = (new - self.padding[:, None]).clamp(0, self.max_positions - 1)
        return positions, _visible(self.slots, new, self.padding)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new = self.num_filled + self.slots[: keys.shape[2]]
        self.keys[layer][:, :, new] = keys
        self.values[layer][:, :, new] = values
        return self.keys[layer], self.values[layer]
