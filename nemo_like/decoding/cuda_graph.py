"""A decoder step whose shapes and addresses never change, which CUDA can replay as one graph.

A step is hundreds of small kernels, and Python takes longer to launch them than a card takes to run them.
Each batch records a graph of its own, on its own caches, so nothing is copied and nothing outlives it.
"""

import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from nemo_like.decoding.stepper import Prompts, left_padded
from nemo_like.nn.attention import round_up
from nemo_like.nn.cache import CrossCache, StaticCache
from nemo_like.nn.decoder import Decoder

# The logits (rows, vocabulary), and the cross-attention queries (clips, layers, heads, head width).
StepOutput = tuple[Tensor, Tensor]
Step = Callable[[Decoder, Tensor, CrossCache, StaticCache], StepOutput]

# The fused attention kernels would pad the mask of any other number of slots, in each layer.
_SLOT_MULTIPLE = 16
_WARM_UP_STEPS = 2
# A process may record only one graph at a time.
_RECORDING = threading.Lock()


def decoder_step(decoder: Decoder, tokens: Tensor, cross: CrossCache, cache: StaticCache) -> StepOutput:
    """What follows `tokens` (rows, time)."""
    queries: list[Tensor] = []
    hidden = decoder(tokens, cross, cache, lambda _, own: queries.append(own[:, :, -1]))
    return decoder.logits(hidden[:, -1]), torch.stack(queries, dim=1)


def _is_plain(module: nn.Module) -> bool:
    """A replay runs no Python, so it would pass over a hook, a wrapper or a branch in a user's own layer."""
    is_known = type(module).__module__.startswith(("nemo_like.", "torch.nn."))
    return is_known and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _has_graphs(device: torch.device) -> bool:
    # The deterministic form of an indexed write may wait for the device, which cannot be recorded.
    return device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def can_record(decoder: Decoder) -> bool:
    return _has_graphs(decoder.positions.device) and all(map(_is_plain, decoder.modules()))


@cache
def _side_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """One for all of a thread's graphs, since cuBLAS keeps a workspace for each stream that it has seen.

    The end of a graph frees its stream's workspace, so two that are alive at once must not share one.
    """
    return torch.cuda.Stream(device)


class _Replayer:
    """Runs a function of no arguments: a few times as it is, and from then on as a graph."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._num_warm_ups = device, 0
        self._recorded: tuple[torch.cuda.CUDAGraph, StepOutput] | None = None

    @property
    def _stream(self) -> torch.cuda.Stream:
        return _side_stream(self._device, threading.get_ident())

    def __call__(self, function: Callable[[], StepOutput]) -> StepOutput:
        """`function` must do the same each time. The next call may overwrite the result."""
        with torch.cuda.device(self._device):
            if self._num_warm_ups < _WARM_UP_STEPS:
                self._num_warm_ups += 1
                return self._warm_up(function)
            if self._recorded is None:
                graph = torch.cuda.CUDAGraph()
                # Other threads go on using the card, as a loader's does to pin memory.
                with (
                    _RECORDING,
                    torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
                ):
                    self._recorded = graph, function()
            self._recorded[0].replay()
            return self._recorded[1]

    def _warm_up(self, function: Callable[[], StepOutput]) -> StepOutput:
        """Compiling and the libraries' set-up cannot be recorded, so they come first, on the same stream."""
        with _RECORDING:
            main, side = torch.cuda.current_stream(), self._stream
            side.wait_stream(main)
            try:
                with torch.cuda.stream(side):
                    return function()
            finally:
                main.wait_stream(side)


class StaticStepper:
    """Has the methods of `Stepper`, but a clip that has ended keeps its rows, which decode nothing of use.

    `feed` starts the next step at once, so a card works on it while the host checks which clips have ended.
    """

    def __init__(
        self,
        decoder: Decoder,
        cross: CrossCache,
        prompts: Prompts,
        width: int,
        max_new_tokens: int,
        compiled_step: Step | None = None,
    ) -> None:
        self._decoder, self._step, self.width = decoder, compiled_step or decoder_step, width
        self._cross = cross if compiled_step is None else _with_bias(cross)
        device = cross.keys[0].device
        prompt, padding = left_padded(prompts, width, device)
        self._length = prompt.shape[1]
        capacity = round_up(self._length + max(max_new_tokens, 1), _SLOT_MULTIPLE)
        self._cache = StaticCache(cross, padding, capacity, decoder.config.max_positions)
        self._replayer = _Replayer(device) if can_record(decoder) else None
        # For each place, the clip's index in the caches, and its rows (places, width).
        self._clips = list(range(len(prompts)))
        self._rows = torch.arange(len(prompt), device=device).view(-1, width)
        self._tokens = prompt.new_zeros(len(prompt), 1)
        self._output = decoder_step(decoder, prompt, self._cross, self._cache)

    def logits(self, rows: list[int] | None, with_queries: bool) -> tuple[Tensor, Tensor | None]:
        (logits, queries), wanted = self._output, self._rows.flatten()
        return logits[wanted if rows is None else wanted[rows]], queries[wanted] if with_queries else None

    def feed(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        if parents is not None:
            sources = torch.arange(len(self._tokens), device=tokens.device)
            sources[self._rows] = self._rows.gather(1, parents)
            self._cache.reorder(sources, self._length)
        self._tokens[self._rows] = tokens[..., None]
        self._output = self._run() if self._replayer is None else self._replayer(self._run)
        self._length += 1

    def _run(self) -> StepOutput:
        return self._step(self._decoder, self._tokens, self._cross, self._cache)

    def keep(self, places: list[int]) -> None:
        if len(places) < len(self._clips):
            self._clips, self._rows = [self._clips[place] for place in places], self._rows[places]

    def widen(self, width: int) -> None:
        self._cache.repeat(self._rows[:, 0].repeat_interleave(width))
        self._tokens, self.width = self._tokens.new_zeros(len(self._clips) * width, 1), width
        self._rows = torch.arange(len(self._tokens), device=self._rows.device).view(-1, width)

    def audio_keys(self, place: int) -> list[Tensor]:
        return [keys[self._clips[place]] for keys in self._cross.keys]


def _with_bias(cross: CrossCache) -> CrossCache:
    """Gives every batch the same kind of mask, since each kind would be compiled anew."""
    first = cross.keys[0]
    bias = first.new_zeros(len(first), 1, 1, first.shape[2])
    if cross.mask is not None:
        bias.copy_(cross.mask if cross.mask.is_floating_point() else torch.where(cross.mask, 0.0, -torch.inf))
    return CrossCache(cross.keys, cross.values, bias)
