"""What makes a run the same run, wherever it and its data now lie and however many ranks it has.

A run's identity is a part of its run.json: the settings that decide what it learns, and digests of its data
and its starting model. A command continues the run only if it gives the same identity.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from nemo_like.data.cache import digest_of
from nemo_like.data.corpus import Corpus
from nemo_like.files import to_json
from nemo_like.logging import clock, counted
from nemo_like.model import Model
from nemo_like.training.compose import TARGET, Command, flatten
from nemo_like.training.config import KEPT_KEYS, Settings, on_resume
from nemo_like.training.corpora import Subset
from nemo_like.training.datamodule import SpeechDataModule

LENGTH_SETTINGS = ("trainer.max_epochs", "trainer.max_steps")


def _names_code(key: str, value: object) -> bool:
    """A run's folder is data, so only a command may name a class that is not torch's own, or one we offer."""
    if key in (f"optim.{TARGET}", f"scheduler.{TARGET}"):
        return not re.fullmatch(
            r"torch\.optim\.(lr_scheduler\.)?\w+|bitsandbytes\.optim\.AdamW8bit", str(value)
        )
    return key.startswith("module.") or TARGET in f"{key} {value}"


def inherited_settings(record: Mapping[str, Any], command: Command) -> dict[str, Any]:
    """The settings that a command takes from the run that it continues, where it does not set them."""
    stored = record["settings"] | record["kept"]
    # A run ends at the first of its two limits, so a new one would be in vain beside the old other.
    is_resized = any(map(command.sets, LENGTH_SETTINGS))
    left_out = LENGTH_SETTINGS if is_resized else ()
    return {
        key: value for key, value in stored.items() if key not in left_out and not _names_code(key, value)
    }


def _model_digest(model: Model) -> str:
    """Reads only a slice of each tensor, which any training changes, so a large model is not read twice."""
    digest = hashlib.sha256()
    for tensor in model.network.state_dict().values():
        digest.update(tensor.flatten()[:1024].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _summary(corpus: Corpus, held_out: Sequence[Subset]) -> dict[str, Any]:
    """The parts of a corpus's identity, so that a refusal can say which of them changed."""
    specs = [part.source.spec for part in corpus.index.sources]
    seconds = corpus.index.column("duration")[corpus.usable].sum()
    places = [place for one in held_out for place in np.searchsorted(corpus.usable, one.rows).tolist()]
    return {
        "size": f"{counted(len(corpus.usable), 'usable row')} ({clock(float(seconds))})",
        "text": corpus.digests["text"],
        "audio": corpus.digests["audio"],
        "counts": corpus.counts(corpus.usable),
        "held_out": digest_of(places) if held_out else None,
        "weights": [spec.weight for spec in specs] if any(spec.weight for spec in specs) else None,
    }


def identify(settings: Settings, model: Model, data: SpeechDataModule, teacher: str | None) -> dict[str, Any]:
    """The identity of a run, as run.json stores it. `model` is the starting one, and `teacher` a digest."""
    held_out, test, noise = (
        data.corpora.held_out,
        data.corpora.test,
        [cut.duration for cut in data.noise_cuts],
    )
    corpora = {
        "data.train": data.train_corpus,
        "data.val": None if "val" in held_out else data.val_corpus,
        "data.test": None if test is None or "test" in held_out else test.corpus,
    }
    contents = {name: corpus and corpus.digests["all"] for name, corpus in corpora.items()}
    # Random weights differ between processors, and the settings already fix them.
    contents["model.pretrained"] = _model_digest(model) if settings.model.pretrained else None
    contents["teacher"] = teacher
    contents["data.replay"] = None if data.replay is None else data.replay.speech.digest()
    contents["data.noise"] = digest_of([round(seconds, 2) for seconds in noise]) if noise else None
    values = dict(flatten(asdict(settings)))
    return {
        "settings": {key: value for key, value in values.items() if on_resume(key) == "fixed"},
        "kept": {key: values[key] for key in KEPT_KEYS},
        "contents": contents,
        "teacher_prompts": data.distillation.prompts(),
        "summaries": {
            name: _summary(corpus, [*held_out.values()] if name == "data.train" else [])
            for name, corpus in corpora.items()
            if corpus is not None
        },
    }


def _how_data_differs(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if not before or not now:
        return []
    if before["size"] != now["size"]:
        return [f"it had {before['size']} and has {now['size']}"]
    names = {
        "text": "text, prompts or order",
        "audio": "audio",
        "weights": "sources' weights",
        "counts": "sources' sizes",
        "held_out": "held-out rows, which follow its speakers and recordings,",
    }
    return [f"its {name} changed" for key, name in names.items() if before[key] != now[key]]


def differences(stored: Mapping[str, Any], this: Mapping[str, Any]) -> list[str]:
    """How two identities differ, in words. The length of the run is left out, since it may grow."""
    found = []
    for name, digest in this["contents"].items():
        how = _how_data_differs(stored["summaries"].get(name), this["summaries"].get(name))
        if how or stored["contents"].get(name) != digest:
            found.append(f"{name} has other content" + (f" ({', '.join(how)})" if how else ""))
    for name, digest in stored["teacher_prompts"].items():
        if not found and this["teacher_prompts"].get(name) != digest:
            found.append(f"{name} has other prompts")
    before, now = stored["settings"], this["settings"]
    for key in sorted((before.keys() | now.keys()) - set(LENGTH_SETTINGS)):
        if before.get(key) != now.get(key):
            found.append(f"{key} was {to_json(before.get(key))} and is now {to_json(now.get(key))}")
    return found


def is_same_run(stored: Mapping[str, Any], this: Mapping[str, Any]) -> bool:
    """Whether two identities agree in everything, the length included."""
    is_as_long = all(stored["settings"].get(key) == this["settings"].get(key) for key in LENGTH_SETTINGS)
    return is_as_long and not differences(stored, this)
