"""`train --multirun`: a run for each combination of the settings that have several values."""

import itertools
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from nemo_like.errors import InputError
from nemo_like.files import read_json
from nemo_like.inference.bulk import is_launched
from nemo_like.logging import notice, printable
from nemo_like.training.compose import Command, config_layers

_MAX_JOBS = 1_000


def _values(setting: str) -> list[str]:
    """The setting once for each value, as Hydra reads 1,2 and range(1,3)."""
    try:
        override = OverridesParser.create().parse_override(setting)
        if not override.is_sweep_override():
            return [setting]
        values = itertools.islice(override.sweep_string_iterator(), _MAX_JOBS + 1)
        return [f"{setting.partition('=')[0]}={value}" for value in values]
    except HydraException:  # Such as a path with spaces. If it is wrong, composing says how.
        return [setting]


def _ranking(reports: dict[str, dict[str, Any] | None]) -> Iterator[str]:
    def figure(report: dict[str, Any] | None, data: str, name: str) -> float:
        value = ((report or {}).get(data) or {}).get("after", {}).get(name)
        return math.inf if value is None else value

    metrics = {report["metric"] for report in reports.values() if report}
    metric = metrics.pop() if len(metrics) == 1 else "wer"
    yield f"\n{'Validation ' + metric:>18} {'Test wer':>9}  Run"
    for job, report in sorted(reports.items(), key=lambda item: figure(item[1], "validation", metric)):
        own, test = (figure(report, *key) for key in (("validation", metric), ("test", "wer")))
        shown = [f"{value:.3f}" if math.isfinite(value) else "" for value in (own, test)]
        lost = f"  (worse at {', '.join(report['worse_at'])})" if report and report["worse_at"] else ""
        yield f"{shown[0] if report else 'failed':>18} {shown[1]:>9}  {job}{lost}"


def run(
    settings: Sequence[str], flags: Sequence[str], config: Sequence[str], config_dir: Sequence[str]
) -> int:
    """`flags` go to each job. It has its own process, which may start ranks, and frees all its memory."""
    if is_launched():
        raise InputError(
            "--multirun starts its own processes. Run it without torchrun, or run each job apart."
        )
    # As in any command, the last value of a key holds.
    choices = [*{setting.partition("=")[0].lstrip("+"): _values(setting) for setting in settings}.values()]
    if math.prod(map(len, choices)) > _MAX_JOBS:
        raise InputError(f"The sweep has over {_MAX_JOBS:,} jobs. Give fewer values.")
    jobs, layers = list(itertools.product(*choices)), config_layers(config)
    # A mistake in the last job shows before the first one runs.
    composed = [Command(*layers, job, config_dir=config_dir).settings() for job in jobs]
    reports: dict[str, dict[str, Any] | None] = {}
    for number, (job, own) in enumerate(zip(jobs, composed, strict=True)):
        out = Path(str(own.out)).expanduser() / str(number)
        name = " ".join([str(out), *(value for value, every in zip(job, choices, strict=True) if every[1:])])
        notice(f"Job {number + 1} of {len(jobs)}: {name}")
        code = subprocess.call([sys.executable, "-m", "nemo_like", "train", *flags, *job, f"out={out}"])
        if code > 128:  # It was asked to stop, so the sweep was too.
            return code
        reports[name] = read_json(out / "report.json") if code == 0 else None
    print("\n".join(printable(line) for text in _ranking(reports) for line in text.split("\n")), flush=True)
    return int(None in reports.values())
