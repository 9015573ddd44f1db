"""The defaults that follow from the model, the data and the hardware."""

import math
import os

import torch

from nemo_like.devices import has_fast_bf16

NEW_MODEL_SPEED_CHANGE = 0.15
SHUFFLE_BUFFER = 1_000
JOIN_SHARE = 0.33
TEACHER_HOURS = 10.0

# The steps to aim for, and the fewest and most passes over the data that may give them.
_FINE_TUNING_LENGTH = (600, 2, 10)
_NEW_MODEL_LENGTH = (3_000, 10, 100)


def batch_tokens(batch_duration: float) -> float:
    """Well above the rate of speech in any script, so it binds only on long contexts and tiny clips."""
    return 50 * batch_duration


def max_epochs(
    steps_per_epoch: int, target_steps: int | None, max_passes: int | None, *, is_new: bool
) -> int:
    """A small corpus needs more passes to get enough steps, and overfits after too many."""
    steps, fewest, most = _NEW_MODEL_LENGTH if is_new else _FINE_TUNING_LENGTH
    return min(max(fewest, math.ceil((target_steps or steps) / steps_per_epoch)), max_passes or most)


def steps_between_validations(total_steps: int) -> int:
    """About four validations, evenly spaced so that one falls at or just after the last step."""
    count = max(min(4, total_steps // 50), math.ceil(total_steps / 1_000), 1)
    return math.ceil(total_steps / count)


def precision(device: torch.device, *, is_sharded: bool = False) -> str:
    if has_fast_bf16(device):
        return "bf16-mixed"
    # Lightning's FSDP2 has no loss scaling.
    return "16-mixed" if device.type == "cuda" and not is_sharded else "32-true"


def uses_tf32(device: torch.device) -> bool:
    """For the products that are left in fp32. The cards that have bf16 have it too."""
    return device.type == "cuda" and has_fast_bf16(device)


def num_workers(device: torch.device) -> int:
    # On a processor, workers would only take cores from the network.
    return 0 if device.type == "cpu" else min(4, os.cpu_count() or 1)


def has_own_memory(device: torch.device) -> bool:
    """Whether running out of memory raises an error. On a host it swaps, or the process is killed."""
    return device.type == "cuda"
