"""Where a model came from: the run that trained it, its base model, and that one's licence."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from nemo_like.errors import InputError
from nemo_like.files import PathLike, read_json, read_text
from nemo_like.formats import hub, native
from nemo_like.logging import warn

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
_ADAPTER_FILE = "adapter_config.json"


@dataclass(frozen=True)
class Provenance:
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
        """For weights that have changed since they were loaded."""
        return replace(self, is_trained=True, settings={}, report={})


def _mapping(text: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _card_metadata(path: Path) -> dict[str, Any]:
    with suppress(InputError):
        if block := re.match(r"\s*---[ \t]*\n(.*?)\n---", read_text(path), flags=re.DOTALL):
            return _mapping(block[1])
    return {}


def _licence_in(metadata: dict[str, Any]) -> dict[str, str] | None:
    firsts = {
        key: value[0] if isinstance(value, list) and value else value for key, value in metadata.items()
    }
    licence = {key: firsts[key] for key in _LICENCE_KEYS if isinstance(firsts.get(key), str)}
    # A link within the base model's repository leads nowhere from ours.
    if not licence.get("license_link", "").startswith("https://"):
        licence.pop("license_link", None)
    return licence if "license" in licence else None


def _from_hub(name: str) -> Provenance:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repo_id, revision = hub.split_revision(name)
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


def _is_on_hub(name: str) -> bool:
    """A folder that has gone, such as runs/first, looks like a Hub id too, and must not reach a card."""
    return hub.is_hub_id(name) and (name in _KNOWN_LICENCES or bool(hub.cache_folders(name)))


def _from_files(path: Path) -> Provenance:
    for part in path.parts:
        if cached := re.fullmatch(r"models--(.+?)--(.+)", part):
            return _from_hub(f"{cached[1]}/{cached[2]}")
    # A card beside a lone file may be about anything.
    metadata = _card_metadata((path.parent if path.name == "model.nemo" else path) / "README.md")
    base = metadata.get("base_model")
    base = base if isinstance(base, str) and hub.is_hub_id(base) else None
    return Provenance(base=base, licence=_licence_in(metadata), is_trained=base is not None)


def run_of(path: Path) -> Path | None:
    """A run's models lie at most three levels below it, and an export kept among them is not one."""
    is_ours = path.suffix == ".ckpt" or any(
        (path / name).is_file() for name in (native.DESCRIPTION_FILE, _ADAPTER_FILE)
    )
    folders = (path, *path.parents[:3]) if is_ours else (path,)
    return next((folder for folder in folders if (folder / "run.json").is_file()), None)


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
    origin = Provenance(has_base=False) if start is None else trace(str(start), depth + 1)
    return replace(origin, is_trained=True, settings=settings, report=report)


def trace(name: PathLike, depth: int = 0) -> Provenance:
    """`name` is any MODEL. A run that started from another run has that one's base."""
    path = Path(name).expanduser()
    if not path.exists():
        return _from_hub(os.fspath(name)) if _is_on_hub(os.fspath(name)) else Provenance()
    # A cached file is a link to a blob that has no name, so only folders are resolved.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if (run := run_of(path)) is not None and depth < _MAX_ANCESTORS:
        return _from_run(run, path, depth)
    if (path / _ADAPTER_FILE).is_file() and depth < _MAX_ANCESTORS:
        return trace(
            str(read_json(path / _ADAPTER_FILE).get("base_model_name_or_path")), depth + 1
        ).retrained()
    return _from_files(path)
