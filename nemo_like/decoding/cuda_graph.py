"""Greedy search with a step whose shapes and addresses never change, which CUDA can replay as one graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nemo_like.decoding.filters import LogitFilter, StopRule
from nemo_like.nn.attention import round_up
from nemo_like.nn.cache import CrossCache, StaticCache
from nemo_like.nn.decoder import Decoder

# Rows, frames and tokens are rounded up to multiples of these, so that later batches fit too.
_BUCKETS = (4, 128, 64)
_WARM_UP_STEPS = 3
# Looking for the end makes the processor wait for the device, so it is done only this often.
_STEPS_BETWEEN_CHECKS = 8


def next_logits(decoder: Decoder, tokens: Tensor, cross: CrossCache, cache: StaticCache) -> Tensor:
    """(rows, time) -> (rows, vocabulary)."""
    return decoder.logits(decoder(tokens, cross, cache)[:, -1])


class StaticDecoder:
    """Decodes batch after batch in the same buffers, which grow only when a batch does not fit.

    A finished row keeps its place, and spare rows decode nothing of use.
    """

    def __init__(self, decoder: Decoder, step: Callable[..., Tensor] = next_logits) -> None:
        """`step` is `next_logits`, compiled."""
        self._decoder, self._next_logits = decoder, step
        self._sizes = (0, 0, 0)
        self._graph: torch.cuda.CUDAGraph | None = None

    def greedy(
        self,
        cross: CrossCache,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        filters: Sequence[LogitFilter],
        should_stop: StopRule | None,
        end_ids: tuple[int, int],
    ) -> list[list[int]]:
        """Each clip's tokens, up to its limit. Either of `end_ids` ends a text, and the first is written."""
        logits = self._prefill(cross, prompts, max(limits))
        generated: list[list[int]] = [[] for _ in limits]
        unfinished, unchecked = list(range(len(limits))), []
        for step in range(max(*limits, 1)):
            for apply in filters:
                apply(logits, step)
            unchecked.append(tokens := logits.argmax(dim=-1))
            if len(unchecked) == _STEPS_BETWEEN_CHECKS or step + 1 >= max(limits[c] for c in unfinished):
                for chosen in torch.stack(unchecked).tolist():
                    for clip in list(unfinished):
                        own = generated[clip]
                        own.append(end_ids[0] if chosen[clip] in end_ids else chosen[clip])
                        is_stopped = should_stop is not None and should_stop(clip, own)
                        if is_stopped or own[-1] in end_ids or len(own) >= limits[clip]:
                            unfinished.remove(clip)
                unchecked = []
            if not unfinished:
                break
            logits = self._step(tokens)
        return generated

    def _run(self) -> Tensor:
        return self._next_logits(self._decoder, self._tokens, self._cross, self._cache)

    def release(self) -> None:
        """Frees the buffers. The next batch makes ones of its own size."""
        self._sizes, self._graph = (0, 0, 0), None
        for name in ("_cross", "_cache", "_logits"):
            vars(self).pop(name, None)

    def _allocate(self, like: CrossCache, sizes: Sequence[int]) -> None:
        self.release()
        rows, frames, capacity = (round_up(*pair) for pair in zip(sizes, _BUCKETS, strict=True))
        first = like.keys[0]
        shape = (rows, first.shape[1], frames, first.shape[3])
        keys, values = ([first.new_zeros(shape) for _ in like.keys] for _ in range(2))
        self._cross = CrossCache(keys, values, first.new_zeros(rows, 1, 1, frames))
        self._cache = StaticCache(self._cross, capacity, self._decoder.config.max_positions)
        self._tokens = first.new_zeros(rows, 1, dtype=torch.long)
        if first.is_cuda:
            self._record(first.device)
        self._sizes = (rows, frames, capacity)

    def _record(self, device: torch.device) -> None:
        # Compiling and the libraries' set-up cannot be recorded, so they happen first, on another stream.
        with torch.cuda.device(device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_STEPS):
                    self._run()
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._logits = self._run()
        self._graph = graph

    def _prefill(self, cross: CrossCache, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> Tensor:
        """Takes a new batch, and gives the logits (clips, vocabulary) of its first tokens."""
        clips, frames, longest = len(prompts), cross.keys[0].shape[2], max(map(len, prompts))
        sizes = (clips, frames, longest + max_new_tokens)
        if any(size > held for size, held in zip(sizes, self._sizes, strict=True)):
            self._allocate(cross, sizes)
        pairs = zip([*self._cross.keys, *self._cross.values], [*cross.keys, *cross.values], strict=True)
        for own, given in pairs:
            own.zero_()[:clips, :, :frames] = given
        bias = self._cross.mask
        assert bias is not None
        bias.zero_()[..., frames:] = -torch.inf
        if cross.mask is not None:
            is_bias = cross.mask.is_floating_point()
            bias[:clips, ..., :frames] = cross.mask if is_bias else torch.where(cross.mask, 0.0, -torch.inf)
        rows = [*prompts, *[prompts[0]] * (len(self._tokens) - clips)]
        self._cache.restart([longest - len(row) for row in rows])
        tokens = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows], device=bias.device)
        return next_logits(self._decoder, tokens, self._cross, self._cache)[:clips]

    def _step(self, tokens: Tensor) -> Tensor:
        """(clips,) -> the logits of the next tokens, which the following step may overwrite."""
        self._tokens[: len(tokens), 0] = tokens
        if self._graph is None:
            return self._run()[: len(tokens)]
        self._graph.replay()
        return self._logits[: len(tokens)]
