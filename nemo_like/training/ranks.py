"""What the processes of one job say to each other. Every rank must make the same calls, in the same order."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from lightning import Trainer
from torch import distributed

Value = TypeVar("Value")


def _is_alone(trainer: Trainer) -> bool:
    return trainer.world_size == 1 or not distributed.is_initialized()


def reduce(trainer: Trainer | None, values: Sequence[float], operation: str) -> list[float]:
    """The `sum`, `min` or `max` of each value over the ranks."""
    if trainer is None or _is_alone(trainer):
        return [float(value) for value in values]
    tensor = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation.upper()))
    return tensor.tolist()


def gather(trainer: Trainer | None, value: Value) -> list[Value]:
    """Each rank's value, in the order of the ranks."""
    if trainer is None or _is_alone(trainer):
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
