"""Reads and writes a LoRA adapter in PEFT's layout. Our additions are in files that PEFT ignores."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_like.errors import InputError
from nemo_like.files import read_json, require_version, write_json
from nemo_like.formats import native
from nemo_like.formats.families import family_of
from nemo_like.formats.hf import ADAPTER_FILE, GENERATION_FILE, is_hub_id, split_revision
from nemo_like.formats.weights import read_tensors, reading, write_tensors, write_tokenizer
from nemo_like.model import Adapter, Model
from nemo_like.nn.lora import DOWN, UP

FORMAT_VERSION = 1
_WEIGHTS_FILE, _OLD_WEIGHTS_FILE = "adapter_model.safetensors", "adapter_model.bin"
_OWN_FILE, _TABLES_FILE = "nemo_like_adapter.json", "vocabulary.safetensors"
# The files that an adapter is written in, beside its tokenizer's.
FILES = (ADAPTER_FILE, _WEIGHTS_FILE, _OWN_FILE, _TABLES_FILE)
_PREFIX, _MATRICES = "base_model.model.", {DOWN: "lora_A.weight", UP: "lora_B.weight"}
# The other ways to start an adapter change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NOT_IMPLEMENTED = ("use_dora", "lora_bias", "fan_in_fan_out", "layer_replication", "use_qalora")
_REMEDY = "Merge it in PEFT with merge_and_unload(), and give the folder that you save that to."


def write_folder(adapter: Adapter, model: Model, folder: Path) -> None:
    """`model` gives the tokenizer and the way to decode, which training can change."""
    family, tensors, layers = family_of(type(model.network.encoder)), {}, set()
    for name, tensor in adapter.layers.items():
        layer, part = name.rsplit(".", 1)
        layer = family.to_peft_name(layer)
        layers.add(layer)
        tensors[f"{_PREFIX}{layer}.{_MATRICES[part]}"] = tensor
    rank = min(next(iter(tensors.values())).shape)
    base, revision = split_revision(adapter.base)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": adapter.scale * rank,
        "target_modules": sorted(layers),
        "inference_mode": True,
    }
    own = {name: value for name, value in adapter.plain_values().items() if name not in ("base", "scale")}
    write_tensors(folder / _WEIGHTS_FILE, tensors)
    write_tensors(folder / _TABLES_FILE, adapter.tables)
    write_tokenizer(model.tokenizer, folder)
    description: dict[str, Any] = native.describe(model) | {"attachments": {}}
    write_json(folder / _OWN_FILE, {"format_version": FORMAT_VERSION, **own, "model": description})
    write_json(folder / ADAPTER_FILE, config)


def load_folder(folder: Path, base: Model) -> Model:
    """`base` with the adapter in `folder` merged into it."""
    adapter, description = read_adapter(folder, base)
    with reading(folder):
        names = [split_revision(name)[0] for name in (adapter.base, str(base.origin))]
        # Without a digest, only the name tells apart models of one size, such as tiny and tiny.en.
        is_named = all(is_hub_id(name) and not Path(name).exists() for name in names)
        if adapter.base_digest is None and is_named and names[0].lower() != names[1].lower():
            raise InputError(f"the adapter is for another base model than {names[1]}. Give it {names[0]}.")
        weights = adapter.weights_over(base)
        if description is None:
            description, files = native.describe(base), base.tokenizer.files()
            saved = family_of(type(base.network.encoder)).saved_prompt_settings(base.prompt, folder)
            description["prompt"]["settings"] |= saved
        else:
            files = native.tokenizer_files(description, folder)
        return native.build(description, files, weights, base.attachments)


def read_adapter(folder: Path, base: Model) -> tuple[Adapter, dict[str, Any] | None]:
    """The adapter, and the description of the model that it makes, if we wrote it."""
    config = read_json(folder / ADAPTER_FILE)
    own = read_json(folder / _OWN_FILE) if (folder / _OWN_FILE).exists() else None
    with reading(folder):
        _require_plain_lora(config)
        name = _base_in(config)
        layers, scales = _read_layers(folder, config, family_of(type(base.network.encoder)).from_peft_name)
        if own is None:
            for layer, scale in scales.items():
                layers[f"{layer}.{UP}"] *= scale
            return Adapter(name, None, 1.0, layers), None
        require_version(own, FORMAT_VERSION, folder / _OWN_FILE)
        tables = read_tensors(folder / _TABLES_FILE)
        scale = next(iter(scales.values()))
        adapter = Adapter(name, own["base_digest"], scale, layers, own["kept_rows"], own["rows"], tables)
        return adapter, own["model"]


def base_of(folder: Path) -> str:
    """The path or Hub id of the model that the adapter was trained on."""
    if not (config := read_json(folder / ADAPTER_FILE)).get("base_model_name_or_path"):
        raise InputError(f"{folder / ADAPTER_FILE} names no base model. Set its base_model_name_or_path.")
    return _base_in(config)


def _base_in(config: dict[str, Any]) -> str:
    base, revision = str(config.get("base_model_name_or_path")), config.get("revision")
    return f"{base}@{revision}" if revision and is_hub_id(base) and not Path(base).exists() else base


def _require_plain_lora(config: dict[str, Any]) -> None:
    if str(config["peft_type"]).strip().upper() != "LORA":
        raise InputError(f"it is a {config['peft_type']} adapter, and only LORA is read. {_REMEDY}")
    unusual = [key for key in _NOT_IMPLEMENTED if config.get(key)]
    unusual += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if unusual:
        raise InputError(f"its {unusual[0]} is not implemented. {_REMEDY}")


def _read_layers(
    folder: Path, config: dict[str, Any], our_name: Callable[[str], str]
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The tensors under our names, and each layer's scale."""
    path = folder / _WEIGHTS_FILE
    tensors = read_tensors(path if path.exists() else folder / _OLD_WEIGHTS_FILE)
    layers, scales = {}, {}
    for name, tensor in tensors.items():
        part = next((ours for ours, theirs in _MATRICES.items() if name.endswith(f".{theirs}")), None)
        if part is None or name.endswith(f"proj_out.{_MATRICES[part]}"):
            raise InputError(f"it changes {name}, and only adapters inside the network are read. {_REMEDY}")
        theirs = name.removeprefix(_PREFIX).removesuffix(f".{_MATRICES[part]}")
        layers[f"{our_name(theirs)}.{part}"] = tensor.float()
        if part == DOWN:
            scales[our_name(theirs)] = _scale(config, theirs, len(tensor))
    if not scales:
        raise InputError("it has no weights. Save it again.")
    return layers, scales


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    # PEFT takes these for regular expressions. The usual ones are plain names, and data is never run.
    if any(re.search(r"[^\w.]", pattern.removeprefix("^")) for pattern, _ in patterns):
        raise InputError(f"its alpha_pattern has a regular expression. {_REMEDY}")
    own = (value for pattern, value in patterns if f".^{layer}".endswith(f".{pattern}") or pattern == layer)
    if not (isinstance(alpha := next(own, config["lora_alpha"]), int | float) and math.isfinite(alpha)):
        raise InputError(f"its lora_alpha is {alpha!r}. Give a number, without quotes, in {ADAPTER_FILE}.")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def needed_files(available: Collection[str], folder: Path) -> Iterator[str]:
    """The files to download, in order. One that lists others is read from `folder` after it is yielded."""
    yield ADAPTER_FILE
    if _OWN_FILE in available:
        yield _OWN_FILE
        yield _TABLES_FILE
        yield from read_json(folder / _OWN_FILE)["model"]["tokenizer"]["files"]
    elif GENERATION_FILE in available:
        yield GENERATION_FILE
    # Last, so that a download that was cut off never looks whole.
    is_old = _OLD_WEIGHTS_FILE in available and _WEIGHTS_FILE not in available
    yield _OLD_WEIGHTS_FILE if is_old else _WEIGHTS_FILE
