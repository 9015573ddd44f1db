"""An export's README.md, and the search for what it says: the model's run, its base model and its licence.

Only numbers and known words are taken from a run, so no path or transcript gets into a card.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from nemo_like.errors import InputError
from nemo_like.export.runtime import Runtime
from nemo_like.files import PathLike, read_json, read_text
from nemo_like.formats import hf, hub, native
from nemo_like.formats.load import load_model
from nemo_like.logging import clock, counted, warn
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
_WITH_SPOKEN_TEXT = " (all or partly synthetic)"
# Each measure's name, and the key of its figure.
_MEASURES = {
    "wer": ("WER", "wer"),
    "drift": ("Drift from the starting model", "wer"),
    "agreement": ("Agreement with the teacher", "agreement"),
}
# From these models' cards, which a cache filled by another tool seldom holds.
_KNOWN_LICENCES = {
    "openai/whisper-tiny": "apache-2.0",
    "openai/whisper-base": "apache-2.0",
    "openai/whisper-small": "apache-2.0",
    "openai/whisper-large-v3-turbo": "mit",
    "nvidia/canary-1b-v2": "cc-by-4.0",
}
_LICENCE_KEYS = ("license", "license_name", "license_link")
_MAX_ANCESTORS = 20


# Where a model came from


@dataclass(frozen=True)
class Provenance:
    """Where a model came from: the run that trained it, its base model, and that one's licence."""

    # False only for a model that was trained from scratch.
    has_base: bool = True
    # The Hub id of the model that it descends from, and the licence fields of that one's card.
    base: str | None = None
    licence: dict[str, str] | None = None
    is_trained: bool = False
    # The run's config.yaml, and its report.json if that measures these very weights.
    settings: dict[str, Any] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)

    def retrained(self) -> "Provenance":
        """The same, for weights that have changed since they were loaded."""
        return replace(self, is_trained=True, settings={}, report={})


def provenance_of(model: Model | PathLike) -> Provenance:
    """Traces a model. What its files say of a loaded one holds only while its weights are still theirs."""
    if not isinstance(model, Model):
        return _trace(model)
    if (source := model.origin) is None:
        return Provenance()
    try:
        stored, held = load_model(source).network.state_dict(), model.network.state_dict()
    except InputError:
        return Provenance()
    is_same = stored.keys() == held.keys() and all(torch.equal(stored[k], held[k].cpu()) for k in held)
    return _trace(source) if is_same else _trace(source).retrained()


def _trace(name: PathLike, depth: int = 0) -> Provenance:
    """`name` is any MODEL. A run that started from another run has that one's base."""
    path = Path(name).expanduser()
    if not path.exists():
        return _from_hub(os.fspath(name)) if _is_on_hub(os.fspath(name)) else Provenance()
    # A cached file is a link to a blob that has no name, so only folders are resolved.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if (run := native.run_of(path)) is not None and depth < _MAX_ANCESTORS:
        return _from_run(run, path, depth)
    if (path / hf.ADAPTER_FILE).is_file() and depth < _MAX_ANCESTORS:
        return _trace(
            str(read_json(path / hf.ADAPTER_FILE).get("base_model_name_or_path")), depth + 1
        ).retrained()
    return _from_files(path)


def _from_run(run: Path, path: Path, depth: int) -> Provenance:
    settings, report = {}, {}
    try:
        settings = _mapping(read_text(run / "config.yaml"))
        if path in (run, run / native.RUN_MODEL_FOLDER, run / "adapter") and (run / "report.json").exists():
            report = read_json(run / "report.json")
    except InputError as error:
        warn(f"the model card leaves something out: {error}")
    if not isinstance(settings.get("model"), dict):
        return Provenance(is_trained=True, report=report)
    start = settings["model"].get("pretrained")
    origin = Provenance(has_base=False) if start is None else _trace(str(start), depth + 1)
    return replace(origin, is_trained=True, settings=settings, report=report)


def _from_files(path: Path) -> Provenance:
    for part in path.parts:
        if cached := re.fullmatch(r"models--(.+?)--(.+)", part):
            return _from_hub(f"{cached[1]}/{cached[2]}")
    # A card beside a lone file may be about anything.
    metadata = _card_metadata(
        (path.parent if path.name in ("model.nemo", "model.pt") else path) / "README.md"
    )
    base = metadata.get("base_model")
    base = base if isinstance(base, str) and hf.is_hub_id(base) else None
    return Provenance(base=base, licence=_licence_in(metadata), is_trained=base is not None)


def _is_on_hub(name: str) -> bool:
    """A folder that has gone, such as runs/first, looks like a Hub id too, and must not reach a card."""
    return hf.is_hub_id(name) and (name in _KNOWN_LICENCES or bool(hub.cache_folders(name)))


def _from_hub(name: str) -> Provenance:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repo_id, revision = hf.split_revision(name)
    # Asking for a branch would move it in the cache to a newer commit, which has no weights there.
    revision = next((snapshot.name for snapshot in hub.named_snapshots(name)), revision)
    card = try_to_load_from_cache(repo_id, "README.md", revision=revision)
    if not isinstance(card, str) and repo_id in _KNOWN_LICENCES:
        return Provenance(base=repo_id, licence={"license": _KNOWN_LICENCES[repo_id]})
    if not isinstance(card, str):
        try:
            card = hf_hub_download(repo_id, "README.md", revision=revision)
        except Exception:  # Offline, or it has no card. Ours then says that the licence is not known.
            return Provenance(base=repo_id)
    return Provenance(base=repo_id, licence=_licence_in(_card_metadata(Path(card))))


def _licence_in(metadata: dict[str, Any]) -> dict[str, str] | None:
    firsts = {
        key: value[0] if isinstance(value, list) and value else value for key, value in metadata.items()
    }
    licence = {key: firsts[key] for key in _LICENCE_KEYS if isinstance(firsts.get(key), str)}
    # A link within the base model's repository leads nowhere from ours.
    if not licence.get("license_link", "").startswith("https://"):
        licence.pop("license_link", None)
    return licence if "license" in licence else None


def _card_metadata(path: Path) -> dict[str, Any]:
    with suppress(InputError):
        if block := re.match(r"\s*---[ \t]*\n(.*?)\n---", read_text(path), flags=re.DOTALL):
            return _mapping(block[1])
    return {}


def _mapping(text: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


# The card


def model_card(
    runtime: Runtime,
    provenance: Provenance,
    example: str,
    findings: Sequence[str],
    *,
    name: str | None,
) -> str:
    """The text of the card. `example` is the call that runs the export, and `findings` are its check's."""
    report, settings = provenance.report, dict(_settings(provenance.settings))
    if provenance.has_base:
        settings = {key: value for key, value in settings.items() if not key.startswith(_SCRATCH_SETTINGS)}
    unused = ("model.lora.",) * (not settings.get("model.lora.rank"))
    unused += ("data.replay_ratio",) * (not report.get("replay_seconds"))
    unused += ("teacher.beam", "teacher.min_confidence") * (not report.get("teacher"))
    settings = {key: value for key, value in settings.items() if not key.startswith(unused)}
    title = name.rpartition("/")[2] if name else "Speech-to-text model"
    listed = yaml.safe_dump(settings, sort_keys=False, default_flow_style=False).strip()
    unmeasured = ["These weights have no measured results on record."]
    sections = {
        f"# {title}": list(_origin(runtime, provenance)),
        "## Use": ["```python", example, "```"],
        "## Checks": [f"- {finding}" for finding in findings],
        "## Results": list(_results(report)) if report else unmeasured * provenance.is_trained,
        "## Training": list(_training(report)) if report else [],
        "## Settings": ["```yaml", listed, "```"] if settings else [],
    }
    metadata = yaml.safe_dump(_metadata(runtime.model, provenance, runtime.target, title), sort_keys=False)
    body = ("\n".join([heading, "", *lines]) for heading, lines in sections.items() if lines)
    return f"---\n{metadata}---\n\n" + "\n\n".join(body) + "\n"


def _metadata(model: Model, provenance: Provenance, target: str, name: str) -> dict[str, Any]:
    results = [
        {
            "task": {"type": _TASK},
            "dataset": {"name": data, "type": "private"},
            "metrics": [{"type": key, "value": after[key]} for key in ("wer", "cer") if key in after],
        }
        for data, measure, _, after in _measured(provenance.report)
        if measure == "wer" and not data.endswith(_WITH_SPOKEN_TEXT)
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


def _languages(model: Model, report: Mapping[str, Any]) -> list[str]:
    trained = {(report.get("main_prompt") or {}).get(key) for key in ("source_lang", "target_lang")}
    prompt = model.prompt
    return [code for code in prompt.languages if code in trained] or list(prompt.trained_languages)


def _origin(runtime: Runtime, provenance: Provenance) -> Iterator[str]:
    model, target = runtime.model, runtime.target
    base = f"[{provenance.base}](https://huggingface.co/{provenance.base})" if provenance.base else None
    if not provenance.has_base:
        made = "trained from scratch"
    else:
        made = f"{'fine-tuned' if provenance.is_trained else 'converted'} from {base or 'a local model'}"
    yield f"A model of {model.num_parameters:,} parameters for {target}, {made} with nemo_like."
    yield f"Its weights are in {runtime.quantize or runtime.precision}."
    if licence := provenance.licence:
        yield f"The base model's licence is `{licence.get('license_name', licence['license'])}`."
    elif provenance.has_base:
        yield "The base model's licence is not known. Find it out before you use or share this model."
    if model.window != runtime.window:
        yield f"nemo_like decodes it in a window fitted to the clip. {target} uses 30 s, and can differ."


def _results(report: Mapping[str, Any]) -> Iterator[str]:
    def percent(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}%"

    yield "| Data | Utterances | Measure | Before | After | 95% interval |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for data, measure, before, after in _measured(report):
        label, key = _MEASURES[measure]
        interval = " to ".join(map(percent, after.get(f"{key}_interval") or []))
        rates = f"{percent(before.get(key))} | {percent(after[key])} | {interval}"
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


def _measured(report: Mapping[str, Any]) -> Iterator[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    """The data's name, the measure, and the scores before and after."""
    for key, name in _DATA_NAMES.items():
        scores = report.get(key) or {}
        usual = "drift" if key == "validation" and report.get("verdict") == "taught" else "wer"
        measure, after = scores.get("measure", usual), scores.get("after") or {}
        # Where `general` is the synthetic speech, it has a row under that name.
        if after.get(_MEASURES[measure][1]) is not None and not scores.get("is_synthetic"):
            name += _WITH_SPOKEN_TEXT * (bool(report.get("terms")) and key in ("validation", "joined"))
            yield name, measure, scores.get("before") or {}, after


def _training(report: Mapping[str, Any]) -> Iterator[str]:
    rows, seconds = report.get("num_train_rows"), report.get("train_seconds")
    size = "a stream" if rows is None else counted(rows, "row")
    size = "labelled by the starting model" if report.get("verdict") == "taught" else size
    yield f"- Training data: {size}" + (f", {clock(seconds)} of audio." if seconds else ".")
    if teacher := report.get("teacher"):
        yield f"- Another model, the teacher, wrote the text of {counted(teacher['num_labels'], 'row')}."
    if report.get("terms"):
        yield "- All or part of it is synthetic speech, made from text, whose voices have their own licences."
    if seconds := report.get("replay_seconds"):
        yield f"- Replayed beside it: {clock(seconds)} of general speech, labelled by the starting model."
    if report.get("is_restyled"):
        yield "- Its text was trained with the case and punctuation that the starting model gave it."
    if (best := report.get("best_step")) is not None:
        yield f"- The weights are those of step {best:,} of {report.get('steps', best):,}."
    if (num_trained := report.get("num_trained_parameters")) is not None:
        yield f"- Parameters trained: {num_trained:,}."
    if (alpha := (report.get("blend") or {}).get("share")) is not None:
        yield f"- The weights are a blend: {alpha:.0%} trained, and the rest the starting model's."
    if (ratio := (report.get("speed") or {}).get("ratio")) is not None:
        yield f"- In nemo_like, it transcribes {ratio:.1f} times as fast as the starting model."


def _settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value in (None, [], {}) or _PATH_SETTINGS.fullmatch(key) or _MACHINE_SETTINGS.fullmatch(key):
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{key}.")
        elif _is_plain(value, may_be_words=_WORDED_SETTINGS.fullmatch(key) is not None):
            yield key, value


def _is_plain(value: Any, *, may_be_words: bool) -> bool:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_plain(item, may_be_words=may_be_words) for item in items)
    return isinstance(value, int | float) or bool(may_be_words and _WORD.fullmatch(str(value)))
