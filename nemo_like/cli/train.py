"""Fine-tune or train a model, and report how much better it got."""

import argparse

import nemo_like
from nemo_like.logging import printable

_SETTINGS = """\
example:
  nemo-like train model.pretrained=openai/whisper-tiny data.train=train.jsonl out=run

common settings (docs/training.md lists them all):
  model.pretrained=MODEL   the model to start from
  model=canary_tiny        or canary_180m or canary_1b, to start from scratch instead
  data.train=DATA          the recordings to learn from
  out=DIR                  the run's folder; the same command again continues the run
  data.val=DATA            picks the best model (default: 5% of data.train)
  data.test=DATA           scored once, at the end
  data.language=CODE       for rows that name none (default: detected)
  data.batch_duration=S    padded seconds in a batch; lower it if memory runs out
  data.replay=DATA         real speech for the model to keep, or none (default: our own; docs/keeping.md)
  data.style=as_written    trains on text with no case or punctuation as it is (default: the model's style)
  recipe=plain             the fastest run, whose model gets worse at all other speech (docs/recipes.md)
  recipe=lora              trains small adapters; recipes combine, as in recipe=[lora,plain]
  recipe=short_window      makes Whisper fast on short clips, from audio with no text
  model.add_languages=[tw] with recipe=new_language, for a language that the model lacks
  optim.lr=RATE            default: follows the model's size
  scheduler=cosine         or constant or inverse_sqrt; optim=adafactor or sgd (docs/extending.md)
  logger=tensorboard       or wandb, or both as logger=[tensorboard,wandb]
  trainer=ddp              or fsdp, to use every GPU; also under torchrun or SLURM
  trainer.max_epochs=N     or any other argument of Lightning's Trainer
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _SETTINGS
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="FILE",
        help="a YAML file of settings, which later files and the overrides outrank; repeatable",
    )
    parser.add_argument(
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of your own recipes and config groups; repeatable",
    )
    parser.add_argument("--cfg", choices=("job",), help="print the settings, and train nothing")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="a run for each value of KEY=A,B, and a table of them"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="start afresh if `out` holds another run, or other files"
    )


def run(arguments: argparse.Namespace) -> int:
    settings, config, config_dir = arguments.settings, arguments.config, arguments.config_dir
    if arguments.cfg:
        from omegaconf import OmegaConf

        from nemo_like.training.compose import Command, config_layers

        composed = Command(*config_layers(config), settings, config_dir=config_dir).composed
        print("\n".join(map(printable, OmegaConf.to_yaml(composed).splitlines())), flush=True)
        return 0
    if arguments.multirun:
        from nemo_like.cli import sweep

        flags = [*(f"--config={path}" for path in config), *(f"--config-dir={path}" for path in config_dir)]
        return sweep.run(settings, flags + ["--overwrite"] * arguments.overwrite, config, config_dir)
    nemo_like.train(settings, config=config, config_dir=config_dir, overwrite=arguments.overwrite)
    return 0
