"""Every setting of a run, each declared once.

The `data.*` section is in `data/config.py`. `compose.py` fills these classes from a user's command.
After a change here, `make settings-doc` writes docs/settings.md again.
"""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from lightning import Trainer

from nemo_like.data.config import DataSettings
from nemo_like.errors import require_choice, suggest
from nemo_like.nn.spec_augment import SpecAugment
from nemo_like.schema import OnResume, Section, info_of, setting
from nemo_like.text.normalizers import NORMALIZERS

METRICS = ("wer", "cer", "raw_wer", "loss")

_FRACTION: dict[str, Any] = {"at_least": 0, "at_most": 1}
_PROBABILITY: dict[str, Any] = {"at_least": 0, "below": 1}
_COUNT: dict[str, Any] = {"at_least": 1, "is_whole": True}
_NUM_MASKS: dict[str, Any] = {"at_least": 0, "at_most": 100, "is_whole": True}
_KEYWORD: dict[str, Any] = {"is_module_keyword": True}
_FREE: dict[str, Any] = {"on_resume": "free"}


@dataclass
class LoraSettings(Section):
    """Low-rank adapters, which are trained in place of the model's weights."""

    prefix = "model.lora."

    rank: int | None = setting(
        None,
        "The rank of the adapters, which `recipe=lora` sets to 16.",
        null="the weights themselves are trained",
        **_COUNT,
    )
    alpha: float | None = setting(
        None, "The adapters are scaled by alpha / rank.", null="twice the rank", at_least=0.001
    )
    dropout: float = setting(0.0, "Dropout on the adapters' input.", **_PROBABILITY)
    layers: list[str] = setting(
        ["layers"],
        "The parts whose linear layers get adapters, named as in `model.freeze`. "
        "The default is every encoder and decoder layer.",
    )


@dataclass
class SpecAugmentSettings(Section):
    """The bands and spans of the features that are blanked in training."""

    prefix = "model.spec_augment."

    # The counts are floats, as stored runs have them.
    freq_masks: float = setting(SpecAugment.freq_masks, "The mel bands that are blanked.", **_NUM_MASKS)
    freq_width: float = setting(
        SpecAugment.freq_width, "The largest share of the mel bins that one band covers.", **_FRACTION
    )
    time_masks: float = setting(SpecAugment.time_masks, "The spans of a clip that are blanked.", **_NUM_MASKS)
    time_width: float = setting(
        SpecAugment.time_width, "The largest share of the clip that one span covers.", **_FRACTION
    )


@dataclass
class ModelSettings(Section):
    """The model to start from or to build, what of it is trained, and its loss."""

    prefix = "model."

    pretrained: str | None = setting(
        None,
        "The [model](inference.md#models) to start from: a Hub id, a folder, a `.nemo` or a `.ckpt`.",
        null="required, unless `model=` names a model to train from scratch",
        is_path=True,
        on_resume="kept",
    )
    add_languages: list[Any] = setting(
        [],
        "[Languages that the model lacks](languages.md), each as `tw`, `{code:tw,like:yo}` or "
        "`{code:tw,replace:yo}`. Use it with `recipe=new_language`.",
    )
    window: str = setting(
        "own",
        "What Whisper's encoder works on in training: all 30 s (`full`), the clip and a sample of the "
        "silence (`sampled`), or the clip alone (`fit`). `own` is `sampled` for a model that decodes with "
        "`full`, and otherwise `fit`. Canary has only `fit`.",
        **_KEYWORD,
    )
    decode_window: str = setting(
        "auto",
        "`fit` or `full` fixes the window that the result decodes with. With `auto` it follows "
        "`model.window`, and after training on `fit` validation chooses.",
        **_KEYWORD,
    )
    freeze: list[str] = setting(
        [],
        "The parts that are not trained, with or without adapters. A part is whole pieces of a dotted name, "
        "with `*` for anything: `encoder`, `decoder.layers.0` or `decoder.*.cross_attention`. "
        "A frozen batch norm keeps its statistics.",
        **_KEYWORD,
    )
    lora: LoraSettings = setting(LoraSettings(), "Adapters.", **_KEYWORD)
    blend: Any = setting(
        "auto",
        "The share of the trained weights in the result, the rest being the starting weights. "
        "With `auto`, validation chooses it.",
        choices=("auto",),
        above=0,
        at_most=1,
    )
    loss_on_prompt: bool = setting(
        False, "Whether the prompt's tokens are targets too, as they are in NeMo.", **_KEYWORD
    )
    label_smoothing: float = setting(
        0.0,
        "Label smoothing for your text in training. The replay and the validation loss have none.",
        **_PROBABILITY | _KEYWORD,
    )
    dropout: float | None = setting(
        None,
        "Dropout in every layer, for this run only. Whisper's encoder has it only inside its feed-forward "
        "layers.",
        null="the model's own",
        **_PROBABILITY | _KEYWORD,
    )
    token_dropout: float = setting(
        0.0,
        "The share of earlier tokens that are hidden from the decoder, against memorising.",
        **_PROBABILITY | _KEYWORD,
    )
    spec_augment: SpecAugmentSettings = setting(SpecAugmentSettings(), "SpecAugment.", **_KEYWORD)
    activation_checkpointing: bool = setting(
        False,
        "Saves memory by running each layer again in the backward pass. The result is the same.",
        **_FREE | _KEYWORD,
    )
    compile: bool = setting(
        False,
        "Runs each layer through `torch.compile` in training. It is meant for a long run on a GPU.",
        **_FREE | _KEYWORD,
    )
    vocab_size: int = setting(
        1024,
        "The most pieces to learn, for a new model or for a language that is added to Canary.",
        **_COUNT,
    )

    # A pretrained model brings its own of these.
    encoder: dict[str, Any] | None = setting(
        None, "For a new model, the encoder's `name` and its arguments, such as `model.encoder.width`."
    )
    decoder: dict[str, Any] | None = setting(
        None, "For a new model, the decoder's sizes, such as `model.decoder.num_layers`."
    )
    prompt: str = setting(
        "canary2", "For a new model, the prompt format: `canary2`, `canary` or one that you registered."
    )
    tokenizer: str | None = setting(
        None,
        "For a new model, a SentencePiece `.model` file, or a Canary model whose tokenizer to use.",
        null="learnt from `data.train`",
        is_path=True,
        on_resume="kept",
    )


@dataclass
class OptimSettings(Section):
    """The optimiser, its peak rate, and the default length of a run."""

    prefix = "optim."

    _target_: str = setting(
        "torch.optim.AdamW",
        "Any torch optimiser. Adam and AdamW get betas of 0.9 and 0.98 and an epsilon of 1e-6.",
    )
    lr: float | None = setting(
        None,
        "The peak learning rate.",
        null="by the model's size: 5e-5 for whisper-tiny, 1.6e-5 for small and 5e-6 for large; "
        "5e-4 with adapters; from scratch 1e-3, falling to 3e-4 at a billion parameters",
        at_least=0,
        **_KEYWORD,
    )
    lr_scale: float = setting(1.0, "Multiplies the rate that a null `optim.lr` gives.", at_least=0)
    target_steps: int | None = setting(
        None,
        "With no `trainer.max_epochs` or `max_steps`, a run lasts enough whole epochs to reach this many "
        "steps: at least 2 epochs, or 10 from scratch.",
        null="600, or 120 if a teacher labels most of the audio, or 3,000 from scratch",
        **_COUNT,
    )
    max_passes: int | None = setting(
        None,
        "The most epochs that `optim.target_steps` may lead to.",
        null="10, or 100 from scratch",
        **_COUNT,
    )
    warmup_steps: int | None = setting(
        None,
        "The rate rises for this many steps, and then follows the scheduler.",
        null="a tenth of the run, up to 500 steps, or 5,000 from scratch",
        at_least=0,
        **_KEYWORD,
    )
    weight_decay: float = setting(
        0.01, "Weight decay, which biases and norms never get.", at_least=0, **_KEYWORD
    )
    options: dict[str, Any] = setting(
        {}, "Any other key is an argument of the optimiser, as in `'optim.betas=[0.9,0.999]'`."
    )


@dataclass
class SchedulerSettings(Section):
    """How the learning rate changes over a run."""

    prefix = "scheduler."

    name: str = setting(
        "linear",
        "What the rate does after the warm-up. `scheduler=NAME` sets it.",
        choices=("linear", "cosine", "constant", "inverse_sqrt"),
    )
    _target_: str | None = setting(
        None,
        "Any torch scheduler in place of ours, such as `torch.optim.lr_scheduler.OneCycleLR`. "
        "It gets no warm-up of ours.",
    )
    options: dict[str, Any] = setting(
        {}, "Any other key is an argument of that scheduler, as in `scheduler.max_lr=1e-4`."
    )


@dataclass
class TrainerSettings(Section):
    """The arguments of Lightning's Trainer that have another default or meaning in a run."""

    prefix = "trainer."

    accelerator: str = setting("auto", "The kind of device. `auto` is CUDA, or else the CPU.", **_FREE)
    devices: Any = setting(
        1, "The devices on each node. Under torchrun or SLURM they come from the launcher.", **_FREE
    )
    precision: Any = setting(
        None,
        "Any of Lightning's precisions.",
        null="`bf16-mixed` where the hardware has it, else `16-mixed` on CUDA without `fsdp`, else `32-true`",
        **_FREE,
    )
    max_epochs: int | None = setting(
        None,
        "A run ends at this or at `trainer.max_steps`, whichever comes first. A larger value extends a run, "
        "even a finished one.",
        null="by `optim.target_steps`, if `trainer.max_steps` is not set either",
        choices=(-1,),
        **_COUNT,
    )
    max_steps: int | None = setting(
        -1,
        "The limit in optimiser steps, of the size that the run began with. -1 is no limit.",
        choices=(-1,),
        **_COUNT,
    )
    val_check_interval: Any = setting(
        None,
        "How often to validate. A whole number counts batches across epochs, and a fraction is of an epoch.",
        null="up to 4 times a run, and at least every 1,000 steps",
    )
    accumulate_grad_batches: int = setting(
        1,
        "The batches in a step on each rank. A run that resumes on as many ranks as it began with keeps it.",
        **_COUNT | _FREE,
    )
    gradient_clip_val: float | None = setting(1.0, "The largest norm of a step's gradient.")
    log_every_n_steps: int = setting(1, "The steps that a row of `metrics.csv` covers.", **_COUNT | _FREE)


@dataclass
class OptionalTrainerSettings(Section):
    """More such arguments, which are among a run's settings only if they are given."""

    prefix = "trainer."

    strategy: str = setting(
        "auto",
        "How the ranks share the model. `trainer=ddp` and `trainer=fsdp` set it.",
        choices=("auto", "ddp", "fsdp"),
        **_FREE,
    )
    num_nodes: int | None = setting(None, "The number of nodes.", null="from the launcher, or 1", **_FREE)
    max_time: Any = setting(
        None,
        "Ends the run after this much training, as `DD:HH:MM:SS`. A larger value, or none, continues a run "
        "that it ended.",
        **_FREE,
    )
    check_val_every_n_epoch: int | None = setting(None, "Validates only in every so many epochs.")
    limit_train_batches: Any = setting(
        None,
        "Shortens an epoch to this many batches on each rank, or to this share. It cannot be 0, or go with "
        "`data.tokens_per_epoch` or a sequential source.",
    )
    limit_val_batches: Any = setting(None, "Shortens each validation in the same way. It cannot be 0.")
    fast_dev_run: Any = setting(
        False,
        "Takes one step and one validation batch, or as many as you give, with no replay, and saves nothing. "
        "It needs no `out`.",
    )
    enable_progress_bar: bool = setting(True, "Shows the run's own progress line.", **_FREE)
    enable_model_summary: bool = setting(False, "Prints Lightning's table of the model.", **_FREE)
    profiler: str | None = setting(None, "One of Lightning's profilers, such as `simple`.", **_FREE)


TRAINER_KEYS = frozenset(inspect.signature(Trainer.__init__).parameters) - {"self"}
# Lightning's arguments that a run cannot honour, and what to do instead.
REFUSED_TRAINER_KEYS = {
    "logger": "Use logger=NAME, or logger.NAME._target_.",
    "callbacks": "Use callbacks.NAME._target_.",
    "default_root_dir": "Set out.",
    "enable_checkpointing": "Use checkpoint.*.",
    "num_sanity_val_steps": "A run always validates its starting model in full.",
    "use_distributed_sampler": "A run deals its batches to the ranks itself.",
    **dict.fromkeys(("min_steps", "min_epochs"), "Only validation.patience ends a run early, so raise that."),
    **dict.fromkeys(("limit_test_batches", "limit_predict_batches"), "Give a smaller data.test."),
    **dict.fromkeys(
        ("plugins", "barebones", "overfit_batches", "model_registry"), "Use a Trainer of your own."
    ),
}


@dataclass
class ValidationSettings(Section):
    """How the best model is picked."""

    prefix = "validation."

    metric: str = setting("wer", "The figure that picks the best model.", choices=METRICS, **_KEYWORD)
    normalizer: str = setting(
        "auto", "What is done to the text before it is [scored](scoring.md).", choices=NORMALIZERS, **_KEYWORD
    )
    patience: int | None = setting(
        None, "Stops the run early, after this many validations with no gain.", **_COUNT | _FREE
    )
    guard: bool = setting(
        True,
        "Prefers a model that is not clearly worse at anything else. False takes the best step whatever it "
        "lost, and only reports that.",
    )


@dataclass
class CheckpointSettings(Section):
    """When a run saves, and which of its models it keeps."""

    prefix = "checkpoint."

    every_n_steps: int | None = setting(
        None, "Saves after this many steps, as well as after each validation.", **_COUNT | _FREE
    )
    every_minutes: float | None = setting(
        10.0, "Saves after this many minutes, as well as after each validation.", at_least=0.001, **_FREE
    )
    keep_best: int = setting(
        3, "How many of the best models are kept, in `checkpoints/best/step-N`.", on_resume="kept", **_COUNT
    )
    average: bool = setting(
        False,
        "Also saves the mean of those models in `average/`, and shows its validation figures.",
        on_resume="kept",
    )


@dataclass
class LoggerSettings(Section):
    """Where a run's figures go besides `metrics.csv`, which is always written."""

    prefix = "logger."

    name: str = setting(
        "csv",
        "`wandb` also logs to Weights & Biases. `logger=wandb` sets it.",
        choices=("csv", "wandb"),
        **_FREE,
    )
    project: str | None = setting(None, "The W&B project.", null="W&B's own, as in `WANDB_PROJECT`", **_FREE)
    entity: str | None = setting(None, "The W&B user or team.", null="W&B's own", **_FREE)
    run_name: str | None = setting(None, "The run's name in W&B.", null="W&B's own", **_FREE)
    offline: bool = setting(False, "Keeps W&B's log in the run's `wandb/` folder, for `wandb sync`.", **_FREE)
    num_samples: int = setting(
        8,
        "The validation rows that W&B shows with their audio, the same ones each time. "
        "0 sends no audio or text.",
        at_least=0,
        **_FREE,
    )
    options: dict[str, Any] = setting(
        {}, "Any other key adds a Lightning logger, as `logger.NAME._target_` and its arguments.", **_FREE
    )


@dataclass
class TeacherSettings(Section):
    """The models that label speech for the run: the starting one, and any other that it is to learn from."""

    prefix = "teacher."

    pretrained: str | None = setting(
        None,
        "A [model](inference.md#models) of any family that [labels the rows with no text]"
        "(no-transcripts.md#from-audio). The replay is still labelled by the starting model.",
        null="every row of `data.train` needs text",
        is_path=True,
        on_resume="kept",
    )
    hotwords: Any = setting(
        None,
        "Terms for that teacher to prefer, as `--hotwords` takes them: a file, or terms with commas between.",
        is_path=True,
        on_resume="kept",
    )
    beam: int = setting(4, "The width of that teacher's search.", at_most=64, **_COUNT)
    min_confidence: float = setting(
        0.37,
        "A label of that teacher is dropped as doubtful if the geometric mean of its tokens' probabilities "
        "is lower.",
        **_FRACTION,
    )
    labels_train: bool = setting(
        False,
        "Whether the starting model's labels replace the text of `data.train`, as in `recipe=short_window`.",
    )
    max_hours: float = setting(
        10.0,
        "The most speech that a teacher labels for one setting, such as `data.replay`. More is sampled "
        "down to this. Of a sequential source, only the first 5,000 rows are read.",
        at_least=0.001,
    )


@dataclass
class Settings(Section):
    """All the settings of a run, as its `config.yaml` has them."""

    model: ModelSettings = setting(ModelSettings(), "The model.")
    data: DataSettings = setting(DataSettings(), "The data.")
    optim: OptimSettings = setting(OptimSettings(), "The optimiser.")
    scheduler: SchedulerSettings = setting(SchedulerSettings(), "The scheduler.")
    module: dict[str, Any] = setting(
        {}, "`module._target_` names a subclass of `SpeechModule`, and the other keys are its own arguments."
    )
    callbacks: dict[str, Any] = setting(
        {},
        "`callbacks.NAME._target_` adds a Lightning callback, and the keys beside it are its arguments. "
        "`ModelCheckpoint` is refused.",
        **_FREE,
    )
    validation: ValidationSettings = setting(ValidationSettings(), "Validation.")
    checkpoint: CheckpointSettings = setting(CheckpointSettings(), "Checkpoints.")
    teacher: TeacherSettings = setting(TeacherSettings(), "The teacher.")
    logger: LoggerSettings = setting(LoggerSettings(), "The loggers.")
    # A mapping, since it takes all of Lightning's arguments. Composing starts it from `TrainerSettings`.
    trainer: dict[str, Any] = setting(
        {}, "Any other argument of Lightning's `Trainer`, which is passed on as it is."
    )
    seed: int = setting(0, "Fixes the split, the batches and the augmentation.", at_least=0)
    out: str | None = setting(
        None,
        "The run's folder. The same command again continues the run.",
        null="required",
        is_path=True,
        **_FREE,
    )


# The field of each key. A mapping such as `callbacks` is one field, whatever it holds.
FIELDS = {
    key: entry
    for section in (Settings(), TrainerSettings(), OptionalTrainerSettings())
    for key, _, entry in section.walk()
}
PATH_KEYS = tuple(key for key, entry in FIELDS.items() if info_of(entry).is_path)
KEPT_KEYS = tuple(key for key, entry in FIELDS.items() if info_of(entry).on_resume == "kept")


def on_resume(key: str) -> OnResume:
    """What a resumed run does with a setting. A key inside a mapping follows the mapping."""
    while key and key not in FIELDS:
        key = key.rpartition(".")[0]
    return info_of(FIELDS[key]).on_resume if key else "fixed"


def module_keywords(section: type[Section]) -> list[str]:
    """The settings of a section that `SpeechModule` takes."""
    return [entry.name for entry in fields(section) if info_of(entry).is_module_keyword]


def from_module_keywords(given: Mapping[str, Any]) -> tuple[ModelSettings, OptimSettings, ValidationSettings]:
    """Deals the keywords of `SpeechModule` to their sections, which check them."""
    known = [module_keywords(section) for section in (ModelSettings, OptimSettings, ValidationSettings)]
    for name in sorted(given.keys() - set(every := list(itertools.chain(*known)))):
        raise TypeError(f"SpeechModule takes no keyword {name}.{suggest(name, every)}")
    model, optim, validation = ({name: given[name] for name in names if name in given} for names in known)
    if model.get("lora") is not None:
        model["lora"] = {"rank": 16, **model["lora"]}  # A mapping asks for adapters, as `recipe=lora` does.
    for name, section in (("lora", LoraSettings), ("spec_augment", SpecAugmentSettings)):
        for key in (inner := model.get(name) or {}):
            require_choice(f"A key of {name}", key, [entry.name for entry in fields(section)])
        model[name] = section(**inner)
    return ModelSettings(**model), OptimSettings(**optim), ValidationSettings(**validation)


def to_module_keywords(
    model: ModelSettings, optim: OptimSettings, validation: ValidationSettings
) -> dict[str, Any]:
    """The other way: the sections' values as keywords of `SpeechModule`, all of them plain."""
    keywords: dict[str, Any] = {}
    for section in (model, optim, validation):
        values = asdict(section)
        keywords |= {name: values[name] for name in module_keywords(type(section))}
    return keywords if model.lora.rank else keywords | {"lora": None}
