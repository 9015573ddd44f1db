"""Our own model folder, and the same content inside a training checkpoint.

Both hold the weights, the tokenizer's files and a *description*: plain values that name each part of the
model in the registry, with its settings.
"""

import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_like.errors import InputError, require_choice
from nemo_like.files import read_json, require_version, write_json
from nemo_like.formats.families import ENCODERS, PROMPTS, TOKENIZERS
from nemo_like.formats.hf import ADAPTER_FILE
from nemo_like.formats.weights import (
    build_network,
    overwrite_tensors,
    read_tensors,
    reading,
    write_tensors,
    write_tokenizer,
)
from nemo_like.model import Adapter, Attachment, Model, SearchRules
from nemo_like.nn.decoder import DecoderConfig
from nemo_like.nn.lora import DOWN, UP

FORMAT_VERSION = 1
CHECKPOINT_VERSION = 3
DESCRIPTION_FILE = "nemo_like.json"
WEIGHTS_FILE = "model.safetensors"
# Patterns for every file that a model folder may have.
FILES = (DESCRIPTION_FILE, WEIGHTS_FILE, "tokenizer.json", "tokenizer.[0-9]*.model", "attachment.*.bin")
RUN_MODEL_FOLDER = "model"
CHECKPOINT_KEY = "nemo_like"
_CHECKPOINT_PREFIX = "network."


def describe(model: Model) -> dict[str, Any]:
    encoder, tokenizer = model.network.encoder, model.tokenizer
    return {
        "format_version": FORMAT_VERSION,
        "encoder": {"name": ENCODERS.name_of(encoder), "settings": encoder.settings},
        "decoder": asdict(model.network.decoder.config),
        "tokenizer": {"name": TOKENIZERS.name_of(tokenizer), "files": sorted(tokenizer.files())},
        "prompt": {"name": PROMPTS.name_of(model.prompt), "settings": model.prompt.settings()},
        "window": model.window,
        "suppressed_tokens": model.suppressed_tokens,
        "suppressed_first_tokens": model.suppressed_first_tokens,
        "search": asdict(model.search),
        # Each file, and the name that it has in an archive.
        "attachments": {f"attachment.{index}.bin": name for index, name in enumerate(model.attachments)},
        "extras": model.extras,
    }


def build(
    description: Mapping[str, Any],
    files: Mapping[str, bytes],
    weights: Mapping[str, Tensor],
    attachments: dict[str, Attachment],
) -> Model:
    """The model that `description` describes, from its tokenizer's `files` and its weights."""
    encoder, prompt = description["encoder"], description["prompt"]
    encoder_type = ENCODERS.find(encoder["name"])
    prompt_type = PROMPTS.find(prompt["name"])
    tokenizer = TOKENIZERS.find(description["tokenizer"]["name"]).from_files(files)
    network = build_network(
        encoder_type, encoder["settings"], DecoderConfig(**description["decoder"]), weights
    )
    return Model(
        network,
        tokenizer,
        prompt_type(tokenizer, **prompt["settings"]),
        **_decoding(description, network.encoder.windows),
        search=SearchRules(**description["search"]),
        attachments=attachments,
        extras=description["extras"],
    )


def _decoding(description: Mapping[str, Any], windows: Collection[str]) -> dict[str, Any]:
    require_choice("window", description["window"], windows)
    lists = {
        name: [*map(int, description[name])] for name in ("suppressed_tokens", "suppressed_first_tokens")
    }
    return {"window": description["window"], **lists}


def restore_decoding(model: Model, description: Mapping[str, Any]) -> None:
    """Gives a model that resumes training the window and the suppressed tokens that its checkpoint has."""
    for name, value in _decoding(description, model.network.encoder.windows).items():
        setattr(model, name, value)


def decoding_as(description: Mapping[str, Any], model: Model) -> Model:
    """A model that shares the network of this one, and has the prompt, window and suppression described."""
    prompt = type(model.prompt)(model.tokenizer, **description["prompt"]["settings"])
    return replace(model, prompt=prompt, **_decoding(description, model.network.encoder.windows))


def _attachments(description: Mapping[str, Any], folder: Path) -> dict[str, Attachment]:
    listed = description["attachments"].items()
    return {name: Attachment(folder.resolve() / Path(file).name) for file, name in listed}


# A folder


def write_folder(model: Model, folder: Path, adapter: Adapter | None = None) -> None:
    """An `adapter` is merged into the file, so that memory need not hold the weights twice."""
    write_tensors(folder / WEIGHTS_FILE, weights := model.network.state_dict())
    if adapter is not None:
        overwrite_tensors(folder / WEIGHTS_FILE, adapter.changes(weights))
    write_tokenizer(model.tokenizer, folder)
    description = describe(model)
    for file, name in description["attachments"].items():
        with model.attachments[name].open() as (source, _), (folder / file).open("wb") as copy:
            shutil.copyfileobj(source, copy)
    write_json(folder / DESCRIPTION_FILE, description)


def load_folder(folder: Path) -> Model:
    description = read_json(folder / DESCRIPTION_FILE)
    require_version(description, FORMAT_VERSION, folder / DESCRIPTION_FILE)
    with reading(folder):
        files = tokenizer_files(description, folder)
        return build(
            description, files, read_tensors(folder / WEIGHTS_FILE), _attachments(description, folder)
        )


def tokenizer_files(description: Mapping[str, Any], folder: Path) -> dict[str, bytes]:
    return {name: (folder / Path(name).name).read_bytes() for name in description["tokenizer"]["files"]}


def other_files(description: Mapping[str, Any]) -> list[str]:
    """The names of the files that lie beside a description."""
    return [*description["tokenizer"]["files"], *description["attachments"], WEIGHTS_FILE]


def run_of(path: Path) -> Path | None:
    """The folder of the run that made the model at `path`, if any. An export kept there is not the run's."""
    is_ours = path.suffix == ".ckpt" or any(
        (path / name).is_file() for name in (DESCRIPTION_FILE, ADAPTER_FILE)
    )
    folders = (path, *path.parents[:3]) if is_ours else (path,)
    return next((folder for folder in folders if (folder / "run.json").is_file()), None)


# A checkpoint


def checkpoint_entry(model: Model, adapter: Adapter | None = None) -> dict[str, Any]:
    """What makes a Lightning checkpoint a whole model. It holds only plain values and tensors."""
    return describe(model) | {
        "format_version": CHECKPOINT_VERSION,
        "tokenizer_files": model.tokenizer.files(),
        "adapter": adapter and adapter.plain_values() | {"tables": adapter.tables},
    }


def load_checkpoint(path: Path, load_base: Callable[[str], Model]) -> Model:
    """`load_base` is called if the checkpoint holds only an adapter."""
    checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
        raise InputError(f"{path} was not written by nemo_like. Give a model folder or a Hub id instead.")
    with reading(path):
        entry = checkpoint[CHECKPOINT_KEY]
        require_version(entry, CHECKPOINT_VERSION, path)
        weights = {
            name.removeprefix(_CHECKPOINT_PREFIX): tensor
            for name, tensor in checkpoint["state_dict"].items()
            if name.startswith(_CHECKPOINT_PREFIX)
        }
        # Attachments can be gigabytes, so a run keeps them only with its best model.
        attachments = _attachments(entry, path.absolute().parent.parent / RUN_MODEL_FOLDER)
        if entry["adapter"]:
            layers = {name: tensor for name, tensor in weights.items() if name.endswith((DOWN, UP))}
            adapter = Adapter(**entry["adapter"], layers=layers)
            weights = adapter.weights_over(load_base(adapter.base))
        return build(entry, entry["tokenizer_files"], weights, attachments)


def base_of_checkpoint(path: Path) -> str | None:
    """The model that it adapts, if it holds only an adapter. Its tensors are mapped, and never read."""
    with reading(path):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        adapter = checkpoint[CHECKPOINT_KEY]["adapter"]
        return adapter["base"] if adapter else None
