"""Fine-tune or train a model, and report how much better it got."""

import argparse
import itertools
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nemo_like
from nemo_like.errors import InputError
from nemo_like.launcher import is_launched, srun_task
from nemo_like.logging import notice, printable

# Hydra and torch are imported inside the functions, so that `--help` starts at once.

_MAX_JOBS = 1_000
_SETTINGS = """\
example:
  nemo-like train model.pretrained=openai/whisper-tiny data.train=train.jsonl out=run

common settings (docs/settings.md lists them all):
  model.pretrained=MODEL   the model to start from
  model=canary_tiny        or canary_180m or canary_1b, to start from scratch instead
  data.train=DATA          the recordings to learn from
  out=DIR                  the run's folder; the same command again continues the run
  data.val=DATA            picks the best model (default: 5% of data.train)
  data.test=DATA           scored once, at the end
  data.test_share=0.1      or hold that share of data.train out as the test
  data.text=FILE           terms or sentences to learn, with or without data.train (docs/no-transcripts.md)
  teacher.pretrained=MODEL labels the rows of data.train that have no text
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
    if arguments.cfg:
        _print_settings(arguments)
    elif arguments.multirun:
        return _sweep(arguments)
    else:
        nemo_like.train(
            arguments.settings,
            config=arguments.config,
            config_dir=arguments.config_dir,
            overwrite=arguments.overwrite,
        )
    return 0


def _print_settings(arguments: argparse.Namespace) -> None:
    from omegaconf import OmegaConf

    from nemo_like.training.compose import Command, config_layers

    command = Command(*config_layers(arguments.config), arguments.settings, config_dir=arguments.config_dir)
    _print(OmegaConf.to_yaml(command.composed).splitlines())


def _sweep(arguments: argparse.Namespace) -> int:
    """A run for each combination of the settings that have several values, and a table that ranks them.

    Each job has its own process, which may start ranks, and which frees all its memory.
    """
    from nemo_like.files import read_json
    from nemo_like.training.compose import Command, config_layers

    if is_launched() or srun_task() is not None:
        raise InputError(
            "--multirun starts its own processes. Run it without torchrun or srun, or run each job apart."
        )
    # As in any command, the last value of a key holds.
    by_key = {setting.partition("=")[0].lstrip("+"): setting for setting in arguments.settings}
    choices = [_values(setting) for setting in by_key.values()]
    if math.prod(map(len, choices)) > _MAX_JOBS:
        raise InputError(f"The sweep has over {_MAX_JOBS:,} jobs. Give fewer values.")
    jobs, layers = list(itertools.product(*choices)), config_layers(arguments.config)
    # All are composed first, so that a mistake in the last job shows before the first one runs.
    roots = [Command(*layers, job, config_dir=arguments.config_dir).settings().out for job in jobs]
    command = [sys.executable, "-m", "nemo_like", "train", *["--overwrite"] * arguments.overwrite]
    command += [f"--config={path}" for path in arguments.config]
    command += [f"--config-dir={path}" for path in arguments.config_dir]
    reports: dict[str, dict[str, Any] | None] = {}
    for number, (job, root) in enumerate(zip(jobs, roots, strict=True)):
        out = Path(str(root)).expanduser() / str(number)
        varied = (value for value, every in zip(job, choices, strict=True) if len(every) > 1)
        name = " ".join([str(out), *varied])
        notice(f"Job {number + 1} of {len(jobs)}: {name}")
        code = subprocess.call([*command, *job, f"out={out}"])
        if code > 128:  # It was asked to stop, so the sweep was too.
            return code
        reports[name] = read_json(out / "report.json") if code == 0 else None
    _print(["", *_ranking(reports)])
    return int(None in reports.values())


def _values(setting: str) -> list[str]:
    """The setting once for each value, as Hydra reads 1,2 and range(1,3)."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(setting)
        if not override.is_sweep_override():
            return [setting]
        values = itertools.islice(override.sweep_string_iterator(), _MAX_JOBS + 1)
        return [f"{setting.partition('=')[0]}={value}" for value in values]
    except HydraException:  # Such as a path with spaces. If it is wrong, composing says how.
        return [setting]


def _ranking(reports: dict[str, dict[str, Any] | None]) -> Iterator[str]:
    """The lines of the closing table, best first. A job that failed has no report."""

    def figure(report: dict[str, Any] | None, data: str, name: str) -> float:
        value = ((report or {}).get(data) or {}).get("after", {}).get(name)
        return math.inf if value is None else value

    metrics = {report["metric"] for report in reports.values() if report}
    # Against a teacher's labels, the figure is an agreement, and the highest is the best.
    usual = (
        "agreement"
        if any(report["validation"].get("measure") == "agreement" for report in reports.values() if report)
        else "wer"
    )
    metric = metrics.pop() if len(metrics) == 1 else usual

    def rank(item: tuple[str, dict[str, Any] | None]) -> float:
        value = figure(item[1], "validation", metric)
        return -value if metric.endswith("agreement") and math.isfinite(value) else value

    yield f"{'Validation ' + metric:>18} {'Test wer':>9}  Run"
    for job, report in sorted(reports.items(), key=rank):
        own, test = (figure(report, *key) for key in (("validation", metric), ("test", "wer")))
        shown = [f"{value:.3f}" if math.isfinite(value) else "" for value in (own, test)]
        lost = f"  (worse at {', '.join(report['worse_at'])})" if report and report["worse_at"] else ""
        yield f"{shown[0] if report else 'failed':>18} {shown[1]:>9}  {job}{lost}"


def _print(lines: list[str]) -> None:
    print("\n".join(map(printable, lines)), flush=True)
