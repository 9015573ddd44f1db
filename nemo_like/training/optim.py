"""The optimiser, the default learning rate, and the schedule that the rate follows."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from lhotse.dataset.sampling.base import CutSampler
from lightning import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from nemo_like.errors import InputError, first_line
from nemo_like.model import Model
from nemo_like.training.config import OptimSettings, SchedulerSettings
from nemo_like.training.datamodule import SpeechDataModule

# A class, or a partial of one. The first takes parameters and `lr`, and the second an optimiser.
MakeOptimizer = Callable[..., Optimizer]
MakeScheduler = Callable[..., LRScheduler]

# A step of a whole matrix moves its output in proportion to its width, and a step of an adapter in
# proportion to its rank. So this rate does not fall with the model's size.
_LORA_LR = 5e-4
# Short, since the whole run may be.
_WARMUP_OF_UNKNOWN_LENGTH = 10
# Beyond this many, an epoch's length would not change the warm-up, and counting would take long.
_MAX_BATCHES_COUNTED = 20_000
# What torch's schedulers call the length of the run.
_LENGTH_ARGUMENTS = ("total_steps", "T_max")


class OptimizerMemory(NamedTuple):
    """The bytes that an optimiser takes for each parameter: all the time, and besides while it steps."""

    state: float
    step: float


def require_optimizer(target: str, device: torch.device, *, is_sharded: bool) -> None:
    """Refuses an optimiser of bitsandbytes where it cannot run."""
    if not target.startswith("bitsandbytes."):
        return
    if find_spec("bitsandbytes") is None:
        raise InputError("The 8-bit optimiser needs its package. Run: pip install 'nemo_like[bitsandbytes]'")
    if is_sharded or device.type == "mps":
        where = "under trainer=fsdp" if is_sharded else "on Apple's GPU"
        raise InputError(f"The 8-bit optimiser does not work {where}. Set optim=adamw or optim=adafactor.")


def default_lr(model: Model, *, has_lora: bool = False, scale: float = 1.0) -> float:
    """The peak rate. Without adapters, it falls with the model's size."""
    if has_lora:
        lr = _LORA_LR
    elif model.origin is None:
        # A new model: 1e-3 up to 10M parameters, falling to 3e-4 at 1B.
        lr = 1e-3 * min(1.0, 10e6 / model.num_parameters) ** 0.26
    else:
        # 5e-5 for whisper-tiny, falling to 5e-6 for the large models. Higher rates forget much more.
        lr = 5e-5 * min(1.0, 38e6 / model.num_parameters) ** 0.6
    rounded = float(f"{lr:.1e}")
    return float(f"{scale * rounded:.3g}")


def lr_factor(step: float, warmup: int, total_steps: float, schedule: str = "linear") -> float:
    """The rate as a share of its peak: a straight rise over the warm-up, and then the named schedule."""
    if step < warmup:
        return min(1.0, (step + 1) / warmup)
    if schedule == "inverse_sqrt":
        return math.sqrt((warmup + 1) / (step + 1))
    if schedule == "constant" or math.isinf(total_steps):
        return 1.0
    remaining = max(0.0, (total_steps - step) / max(1, total_steps - warmup))
    return (1 - math.cos(math.pi * remaining)) / 2 if schedule == "cosine" else remaining


class Optimization:
    """Makes a module's optimiser and scheduler, and keeps the rate on its schedule.

    `scheduler` is the name of a schedule of ours, or makes one of torch's. `progress` gives the steps done
    and in all, or None to leave the counting to Lightning.
    """

    def __init__(
        self,
        optimizer: MakeOptimizer,
        scheduler: str | MakeScheduler,
        settings: OptimSettings,
        progress: Callable[[], tuple[float, float] | None],
        *,
        is_new_model: bool,
    ) -> None:
        self._optimizer, self._settings, self._progress = optimizer, settings, progress
        self._scheduler = SchedulerSettings(scheduler).name if isinstance(scheduler, str) else scheduler
        self._is_adam = getattr(optimizer, "func", optimizer) in (torch.optim.AdamW, torch.optim.Adam)
        self._max_warmup = 5_000 if is_new_model else 500
        self._fused: bool | None = None
        # As Lightning counts them, and the warm-up that they called for when the optimiser was made.
        self._total_steps, self._planned_warmup = math.inf, 0

    @property
    def has_fixed_length(self) -> bool:
        """Whether the scheduler is made for a number of steps, so that its run cannot be extended."""
        return not isinstance(self._scheduler, str) and bool(_length_arguments(self._scheduler))

    def setup(self, trainer: Trainer) -> None:
        # None, since False would turn `foreach` off too.
        self._fused = trainer.strategy.root_device.type in ("cpu", "cuda") or None

    def memory(self, device: torch.device) -> OptimizerMemory:
        """It is measured by a step on one matrix."""
        parameter = nn.Parameter(torch.ones(256, 256, device=device))
        parameter.grad = torch.ones_like(parameter)
        optimizer = self._make_optimizer([parameter], 1e-3)
        optimizer.step(lambda: 0.0)
        state = sum(value.nbytes for value in optimizer.state[parameter].values() if torch.is_tensor(value))
        # torch's `foreach` kernels make a result for every parameter at once.
        if (is_foreach := optimizer.defaults.get("foreach", False)) is None:
            is_foreach = not (optimizer.defaults.get("fused") or isinstance(optimizer, torch.optim.Adafactor))
        return OptimizerMemory(state / parameter.numel(), 4.0 * is_foreach)

    def configure(
        self, parameters: Iterable[nn.Parameter], lr: float, trainer: Trainer, data: SpeechDataModule | None
    ) -> dict[str, Any]:
        """What `configure_optimizers` returns."""
        optimizer = self._make_optimizer(parameters, lr)
        # A fused one would take fp16's loss scale out itself, too late for callbacks and for clipping.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        total = progress[1] if (progress := self._progress()) else _planned_steps(trainer, data)
        self._total_steps = math.inf if total is None else total
        self._planned_warmup = self._warmup(total)
        # Lightning wants a monitor for a plateau, though `after_validation` is what steps it.
        config = {"interval": "step", "monitor": "lr", "strict": False}
        return {
            "optimizer": optimizer,
            "lr_scheduler": config | {"scheduler": self._make_scheduler(optimizer)},
        }

    def _make_optimizer(self, parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": self._settings.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},  # Biases and norms.
        ]
        usual = {"betas": (0.9, 0.98), "eps": 1e-6, "fused": self._fused} if self._is_adam else {}
        try:
            return self._optimizer(groups, **usual | getattr(self._optimizer, "keywords", {}) | {"lr": lr})
        except (TypeError, ValueError) as error:
            raise InputError(f"The optimiser cannot be made ({first_line(error)}). Check optim.*.") from error

    def _make_scheduler(self, optimizer: Optimizer) -> LRScheduler:
        if isinstance(make := self._scheduler, str):
            # A lambda, since LambdaLR would put the attributes of any other callable into checkpoints.
            return LambdaLR(optimizer, lambda step: self._lr_factor(step))
        if math.isfinite(self._total_steps):
            needed = _length_arguments(make) - getattr(make, "keywords", {}).keys()
            make = partial(make, **dict.fromkeys(needed, int(self._total_steps)))
        try:
            return make(optimizer)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The scheduler cannot be made ({first_line(error)}). Check scheduler.*."
            ) from error

    def _warmup(self, total_steps: float | None) -> int:
        if self._settings.warmup_steps is not None:
            return self._settings.warmup_steps
        if total_steps is None:
            return _WARMUP_OF_UNKNOWN_LENGTH
        return math.ceil(min(total_steps / 10, self._max_warmup))

    def _lr_factor(self, step: float) -> float:
        step, total = self._progress() or (step, self._total_steps)
        return lr_factor(step, self._planned_warmup, total, str(self._scheduler))

    def reset_lr(self, lr: float, trainer: Trainer) -> None:
        """The rate in a checkpoint is wrong for a run that is being extended."""
        if self._progress() and isinstance(self._scheduler, str):
            for group in trainer.optimizers[0].param_groups:
                group["lr"] = lr * self._lr_factor(trainer.global_step)

    def estimate_length(self, trainer: Trainer) -> None:
        """Once an epoch has passed, it shows the length of a loader that has none."""
        num_epochs = trainer.max_epochs or -1
        if math.isinf(self._total_steps) and trainer.current_epoch and num_epochs > 0:
            self._total_steps = trainer.global_step / trainer.current_epoch * num_epochs

    def after_step(self, scheduler: LRScheduler) -> None:
        # Fewer ranks take more steps than were planned. Past its end, a schedule would fail or rise again.
        length = min(getattr(scheduler, name, math.inf) for name in _LENGTH_ARGUMENTS)
        if not isinstance(scheduler, ReduceLROnPlateau) and scheduler.last_epoch + 1 < length:
            scheduler.step()

    def after_validation(self, trainer: Trainer, metric: float) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            for config in trainer.lr_scheduler_configs:
                if isinstance(config.scheduler, ReduceLROnPlateau):
                    config.scheduler.step(metric)

    def adapt_states(self, optimizer_states: Iterable[dict[str, Any]]) -> None:
        """The device or the precision may have changed since a checkpoint was written."""
        for state in optimizer_states if self._is_adam else ():
            for group in state["param_groups"]:
                group["fused"] = self._fused


def _length_arguments(make: MakeScheduler) -> set[str]:
    return inspect.signature(make).parameters.keys() & _LENGTH_ARGUMENTS


def _planned_steps(trainer: Trainer, data: SpeechDataModule | None) -> float | None:
    """The steps that the Trainer's limits allow. None if that is known only after the first epoch."""
    total, num_epochs = trainer.estimated_stepping_batches, trainer.max_epochs or -1
    total = math.inf if total < 0 else total
    if num_epochs < 0 or math.isfinite(trainer.num_training_batches):
        return total
    if data is not None:
        return min(total, data.sampler.steps_in(num_epochs))
    if (num_batches := _count_batches(trainer.train_dataloader)) is None:
        return None if math.isinf(total) else total
    if math.isinf(num_batches):
        return total
    return min(total, num_epochs * math.ceil(num_batches / trainer.accumulate_grad_batches))


def _count_batches(loader: Any) -> float | None:
    """The batches in an epoch of a Lhotse sampler. Infinite for very many, and None for any other loader."""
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


def _generators_in(holder: object, depth: int = 3) -> Iterator[object]:
    for value in getattr(holder, "__dict__", {}).values() if depth else ():
        yield from [value] if inspect.isgenerator(value) else _generators_in(value, depth - 1)
