"""The optimiser, and the schedule of its learning rate."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from lhotse.dataset.sampling.base import CutSampler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nemo_like.errors import InputError, first_line

# A class, or a partial of one. The first takes parameters and `lr`, and the second an optimiser.
MakeOptimizer = Callable[..., Optimizer]
MakeScheduler = Callable[..., LRScheduler]

# Beyond this many, an epoch's length would not change the warm-up, and counting would take long.
_MAX_BATCHES_COUNTED = 20_000
# What torch's schedulers call the length of the run.
_LENGTH_ARGUMENTS = ("total_steps", "T_max")


def _remaining(step: float, warmup: int, total: float) -> float:
    return 1.0 if math.isinf(total) else max(0.0, (total - step) / max(1, total - warmup))


# The share of the peak rate at a step after the warm-up.
SCHEDULES: dict[str, Callable[[float, int, float], float]] = {
    "linear": _remaining,
    "cosine": lambda *progress: (1 - math.cos(math.pi * _remaining(*progress))) / 2,
    "constant": lambda *_: 1.0,
    "inverse_sqrt": lambda step, warmup, _: math.sqrt((warmup + 1) / (step + 1)),
}


def rate_factor(step: float, warmup: int, total_steps: float, schedule: str = "linear") -> float:
    """A straight rise over the warm-up, and then the schedule."""
    return min(1.0, (step + 1) / warmup) if step < warmup else SCHEDULES[schedule](step, warmup, total_steps)


def is_adam(make: MakeOptimizer) -> bool:
    return getattr(make, "func", make) in (torch.optim.AdamW, torch.optim.Adam)


def make_optimizer(
    make: MakeOptimizer, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float, *, fused: bool
) -> Optimizer:
    """Biases and norms have no weight decay."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    usual = {"betas": (0.9, 0.98), "eps": 1e-6, "fused": fused or None} if is_adam(make) else {}
    try:
        return make(groups, **usual | getattr(make, "keywords", {}) | {"lr": lr})
    except (TypeError, ValueError) as error:
        raise InputError(f"The optimiser cannot be made ({first_line(error)}). Check optim.*.") from error


def takes_length(make: MakeScheduler) -> bool:
    return not inspect.signature(make).parameters.keys().isdisjoint(_LENGTH_ARGUMENTS)


def has_steps_left(scheduler: LRScheduler) -> bool:
    """Fewer ranks take more steps than were planned. Past its end, a schedule would fail or rise again."""
    return all(scheduler.last_epoch + 1 < getattr(scheduler, name, math.inf) for name in _LENGTH_ARGUMENTS)


def make_scheduler(make: MakeScheduler, optimizer: Optimizer, total_steps: float) -> LRScheduler:
    """One that needs the run's length is given it."""
    arguments, given = inspect.signature(make).parameters, getattr(make, "keywords", {})
    if math.isfinite(total_steps):
        needed = (name for name in _LENGTH_ARGUMENTS if name in arguments and name not in given)
        make = partial(make, **dict.fromkeys(needed, int(total_steps)))
    try:
        return make(optimizer)
    except (TypeError, ValueError) as error:
        raise InputError(f"The scheduler cannot be made ({first_line(error)}). Check scheduler.*.") from error


def _generators_in(holder: object, depth: int = 3) -> Iterator[object]:
    for value in getattr(holder, "__dict__", {}).values() if depth else ():
        yield from [value] if inspect.isgenerator(value) else _generators_in(value, depth - 1)


def count_batches(loader: Any) -> float | None:
    """In an epoch of a Lhotse sampler's loader. Infinite for very many, and None for any other loader."""
    samplers = (getattr(holder, "sampler", None) for holder in (loader, getattr(loader, "dataset", None)))
    if (sampler := next((one for one in samplers if isinstance(one, CutSampler)), None)) is None:
        return None
    try:
        # Lightning has begun to read it. The copy starts afresh, so it needs none of its generators.
        fresh = copy.deepcopy(sampler, dict.fromkeys(map(id, _generators_in(sampler))))
    except TypeError:  # It holds a thread or an open file.
        return None
    count = sum(1 for _ in itertools.islice(fresh, _MAX_BATCHES_COUNTED))
    return count if count < _MAX_BATCHES_COUNTED else math.inf
