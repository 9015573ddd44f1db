"""An export's README.md. Only numbers and known words are taken from a run, so no path or text gets in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from nemo_like.formats.provenance import Provenance
from nemo_like.logging import clock, counted
from nemo_like.model import Model

CARD_FILE = "README.md"
_TASK = "automatic-speech-recognition"
# The settings whose values are words that a user picks from a list, rather than names of their own.
_WORDED_SETTINGS = re.compile(
    r"model\.(blend|window|decode_window|prompt|freeze|add_languages|encoder\.name|lora\..*)"
    r"|data\.(language|style)|validation\.(metric|normalizer)|trainer\.precision"
)
_WORD = re.compile(r"[\w.*-]{1,60}")
# These change where or how fast a run goes, and not what it learns.
_MACHINE_SETTINGS = re.compile(
    r"(logger|checkpoint)\..*|data\.(num_workers|pin_memory|prefetch_factor|profile|probe_memory)"
    r"|trainer\.(log_every_n_steps|enable_progress_bar)"
)
_PATH_SETTINGS = re.compile(
    r"out|model\.(pretrained|tokenizer)|data\.(train|val|test|replay|general|noise|codec)"
)
# A pretrained model has its own.
_SCRATCH_SETTINGS = ("model.encoder.", "model.decoder.", "model.prompt")
_DATA_NAMES = {
    "validation": "Validation data",
    "test": "Test data",
    "joined": "Validation clips, joined",
    "general": "General speech",
    "synthetic": "Synthetic general speech",
}


def _is_plain(value: Any, *, may_be_words: bool) -> bool:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_plain(item, may_be_words=may_be_words) for item in items)
    return isinstance(value, int | float) or bool(may_be_words and _WORD.fullmatch(str(value)))


def _settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value in (None, [], {}) or _PATH_SETTINGS.fullmatch(key) or _MACHINE_SETTINGS.fullmatch(key):
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{key}.")
        elif _is_plain(value, may_be_words=_WORDED_SETTINGS.fullmatch(key) is not None):
            yield key, value


def _measured(report: Mapping[str, Any]) -> Iterator[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    """The data's name, the measure, and the scores before and after."""
    for key, name in _DATA_NAMES.items():
        scores = report.get(key) or {}
        # Where `general` is the synthetic speech, it has a row under that name.
        if (scores.get("after") or {}).get("wer") is not None and not scores.get("is_synthetic"):
            usual = "drift" if key == "validation" and report.get("verdict") == "taught" else "wer"
            yield name, scores.get("measure", usual), scores.get("before") or {}, scores["after"]


def _languages(model: Model, report: Mapping[str, Any]) -> list[str]:
    trained = {(report.get("main_prompt") or {}).get(key) for key in ("source_lang", "target_lang")}
    return [code for code in model.prompt.languages if code in trained] or list(model.prompt.languages)


def _metadata(model: Model, provenance: Provenance, target: str, name: str) -> dict[str, Any]:
    results = [
        {
            "task": {"type": _TASK},
            "dataset": {"name": data, "type": "private"},
            "metrics": [{"type": key, "value": after[key]} for key in ("wer", "cer") if key in after],
        }
        for data, measure, _, after in _measured(provenance.report)
        if measure == "wer"
    ]
    metadata = {
        "pipeline_tag": _TASK,
        "library_name": target,
        "tags": ["audio", _TASK, "nemo_like"],
        "language": _languages(model, provenance.report),
        "base_model": provenance.base,
        **(provenance.licence or {}),
        "model-index": [{"name": name, "results": results}] if results else None,
    }
    return {key: value for key, value in metadata.items() if value is not None}


def _origin(model: Model, provenance: Provenance, target: str) -> Iterator[str]:
    base = f"[{provenance.base}](https://huggingface.co/{provenance.base})" if provenance.base else None
    if not provenance.has_base:
        made = "trained from scratch"
    else:
        made = f"{'fine-tuned' if provenance.is_trained else 'converted'} from {base or 'a local model'}"
    yield f"A model of {model.num_parameters:,} parameters for {target}, {made} with nemo_like."
    if licence := provenance.licence:
        yield f"The base model's licence is `{licence.get('license_name', licence['license'])}`."
    elif provenance.has_base:
        yield "The base model's licence is not known. Find it out before you use or share this model."
    if model.window == "fit" and "full" in model.network.encoder.windows:
        yield "nemo_like decodes it in a window fitted to the clip. Other runtimes use 30 s, and can differ."


def _training(report: Mapping[str, Any]) -> Iterator[str]:
    rows, seconds = report.get("num_train_rows"), report.get("train_seconds")
    size = "a stream" if rows is None else counted(rows, "row")
    size = "labelled by the starting model" if report.get("verdict") == "taught" else size
    yield f"- Training data: {size}" + (f", {clock(seconds)} of audio." if seconds else ".")
    if seconds := report.get("replay_seconds"):
        yield f"- Replayed beside it: {clock(seconds)} of general speech, labelled by the starting model."
    if report.get("is_restyled"):
        yield "- Its text was trained with the case and punctuation that the starting model gave it."
    if (best := report.get("best_step")) is not None:
        yield f"- The weights are those of step {best:,} of {report.get('steps', best):,}."
    if (num_trained := report.get("num_trained_parameters")) is not None:
        yield f"- Parameters trained: {num_trained:,}."
    if (share := (report.get("blend") or {}).get("share")) is not None:
        yield f"- The weights are a blend: {share:.0%} trained, and the rest the starting model's."
    if (ratio := (report.get("speed") or {}).get("ratio")) is not None:
        yield f"- In nemo_like, it transcribes {ratio:.1f} times as fast as the starting model."


def _results(report: Mapping[str, Any]) -> Iterator[str]:
    def percent(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}%"

    yield "| Data | Utterances | Measure | Before | After | 95% interval |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for data, measure, before, after in _measured(report):
        label = "WER" if measure == "wer" else "Drift from the starting model"
        interval = " to ".join(map(percent, after.get("wer_interval") or []))
        rates = f"{percent(before.get('wer'))} | {percent(after['wer'])} | {interval}"
        yield f"| {data} | {after.get('num_utterances', '')} | {label} | {rates} |"
    yield ""
    yield "Measured by nemo_like. The validation data also chose the model, so its figure flatters it."
    if report.get("blend") and report.get("replay_seconds"):
        yield "Speech held out of the replay helped to choose the blend."
    if worse_at := report.get("worse_at"):
        names = ", ".join(str(name).replace("_", " ") for name in worse_at)
        yield f"It is clearly worse than the starting model in these tests: {names}."
    if not report.get("general"):
        yield "General speech was not measured."


def model_card(
    model: Model,
    provenance: Provenance,
    target: str,
    example: str,
    findings: Sequence[str],
    *,
    name: str | None,
) -> str:
    """`example` is the call that runs it, and `findings` are what its check found."""
    report, settings = provenance.report, dict(_settings(provenance.settings))
    if provenance.has_base:
        settings = {key: value for key, value in settings.items() if not key.startswith(_SCRATCH_SETTINGS)}
    unused = ("model.lora.",) * (not settings.get("model.lora.rank"))
    unused += ("data.replay_ratio",) * (not report.get("replay_seconds"))
    settings = {key: value for key, value in settings.items() if not key.startswith(unused)}
    title = name.rpartition("/")[2] if name else "Speech-to-text model"
    listed = yaml.safe_dump(settings, sort_keys=False, default_flow_style=False).strip()
    unmeasured = ["These weights have no measured results on record."]
    sections = {
        f"# {title}": list(_origin(model, provenance, target)),
        "## Use": ["```python", example, "```"],
        "## Checks": [f"- {finding}" for finding in findings],
        "## Results": list(_results(report)) if report else unmeasured * provenance.is_trained,
        "## Training": list(_training(report)) if report else [],
        "## Settings": ["```yaml", listed, "```"] if settings else [],
    }
    metadata = yaml.safe_dump(_metadata(model, provenance, target, title), sort_keys=False)
    body = ("\n".join([heading, "", *lines]) for heading, lines in sections.items() if lines)
    return f"---\n{metadata}---\n\n" + "\n\n".join(body) + "\n"
