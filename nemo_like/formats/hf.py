"""Hugging Face's conventions that hold for every family: Hub ids, and the files of a transformers folder."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from torch import Tensor

from nemo_like.errors import InputError
from nemo_like.files import read_json
from nemo_like.formats.weights import read_tensors, reading
from nemo_like.text.sentencepiece import is_tokenizer_file

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_config.json"
FEATURE_FILES = ("preprocessor_config.json", "processor_config.json")
# In order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?", flags=re.ASCII)


def is_hub_id(name: str) -> bool:
    """Whether `name` looks like `owner/model`, with or without `@revision`: a branch, a tag or a commit."""
    return _HUB_ID.fullmatch(name) is not None


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository and the revision in a Hub id. A local path is left whole."""
    repo_id, _, revision = name.partition("@")
    return (repo_id, revision) if revision and is_hub_id(name) and not Path(name).exists() else (name, None)


def files_in(folder: Path) -> set[str]:
    """The files' names. A link whose target has gone, as in a cache that was half cleared, is no file."""
    return {path.name for path in folder.iterdir() if path.is_file()}


def homes_of(folder: Path) -> list[Path]:
    """Where a model's small files may lie: a Trainer's script saves the processor above the checkpoints."""
    real = folder.resolve()
    is_checkpoint = re.search(r"checkpoint-\d+", real.name) or (real / "trainer_state.json").is_file()
    return [folder, real.parent] if is_checkpoint else [folder]


def find_file(folder: Path, name: str) -> Path | None:
    return next((home / name for home in homes_of(folder) if (home / name).is_file()), None)


def weights_entry(available: Collection[str]) -> str | None:
    """The file that holds the weights, or lists their shards."""
    return next((name for name in _WEIGHT_FILES if name in available), None)


def weight_files(entry: Path) -> list[str]:
    """The files that hold the weights: `entry` itself, or the shards that it lists."""
    if entry.suffix != ".json":
        return [entry.name]
    with reading(entry):
        return sorted({Path(shard).name for shard in read_json(entry)["weight_map"].values()})


def read_weights(folder: Path, rename: Callable[[str], str]) -> dict[str, Tensor]:
    entry = weights_entry(files_in(folder))
    if entry is None:
        raise InputError(f"{folder} has no weights. Put model.safetensors, or its shards and index, there.")
    files = weight_files(folder / entry)
    return {rename(name): tensor for file in files for name, tensor in read_tensors(folder / file).items()}


def tokenizer_files(available: Collection[str]) -> list[str]:
    """Which files make the tokenizer. Our exports add SentencePiece models, which are the more exact."""
    if own := sorted(filter(is_tokenizer_file, available)):
        return own
    return (
        ["tokenizer.json"]
        if "tokenizer.json" in available
        else ["vocab.json", "merges.txt", "added_tokens.json"]
    )


def find_tokenizer(folder: Path, spares: Sequence[Path]) -> list[Path]:
    """The tokenizer's files, from the first place that has them all. `spares` are looked in last."""
    for home in (*homes_of(folder), *spares):
        available = files_in(home)
        if set(names := tokenizer_files(available)) <= available:
            return [home / name for name in names]
    raise InputError(f"{folder} has no tokenizer. Copy in tokenizer.json from the model that it came from.")
