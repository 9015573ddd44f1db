"""Opens whatever MODEL names, in any format, and lists the files that it is read from."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.formats import hf, hub, native, nemo, peft, whisper_openai
from nemo_like.formats.families import read_config
from nemo_like.model import Model


def load_model(name: PathLike, adapter: PathLike | None = None) -> Model:
    """Loads a folder, a file or a Hub id onto the CPU.

    `adapter` is merged into the model, in place of the base that it names.
    """
    if adapter is None:
        return _load(name, ())
    path = _find(adapter)
    if not (path.suffix.lower() == ".ckpt" or (path / hf.ADAPTER_FILE).is_file()):
        raise InputError(f"{adapter} is not an adapter. Give a folder with {hf.ADAPTER_FILE}.")
    return replace(_read(adapter, lambda _, spares: _load(name, (), spares)), origin=_origin(adapter))


def _load(name: PathLike, adapters: tuple[str, ...], spares: Sequence[Path] = ()) -> Model:
    """`adapters` are those that led here as each other's bases, so that a circle of them is noticed."""

    def load_base(base: str, own_spares: Sequence[Path]) -> Model:
        if _origin(base) in (chain := (*adapters, _origin(name))):
            raise InputError(f"{name} is an adapter of itself. Set its base_model_name_or_path.")
        try:
            return _load(base, chain, own_spares)
        except InputError as error:
            raise InputError(
                f"{name} holds only an adapter, and its base model did not load: {error} If that has moved, "
                "use the run's folder, or nemo_like.load(BASE, adapter=...)."
            ) from None

    return replace(_read(name, load_base, spares), origin=_origin(name))


def _read(
    name: PathLike, load_base: Callable[[str, Sequence[Path]], Model], spares: Sequence[Path] = ()
) -> Model:
    """Picks the format. `spares` are folders that may have a tokenizer, if the model has none."""
    path = _find(name)
    if _is_checkpoint(path):
        return native.load_checkpoint(path, lambda base: load_base(base, ()))
    if path.is_file() and path.suffix.lower() == ".nemo":
        return nemo.load_archive(path)
    if path.is_file() and path.suffix.lower() == ".pt":
        return whisper_openai.load_file(path)
    for folder in (path, path / native.RUN_MODEL_FOLDER):
        if (folder / native.DESCRIPTION_FILE).is_file():
            return native.load_folder(folder)
    if len(archives := list(path.glob("*.nemo"))) == 1:
        return nemo.load_archive(archives[0])
    # Before config.json, which transformers' Trainer may leave beside an adapter.
    if (path / hf.ADAPTER_FILE).is_file():
        return peft.load_folder(path, load_base(peft.base_of(path), hf.homes_of(path)))
    if (path / hf.CONFIG_FILE).is_file():
        family, config = read_config(path / hf.CONFIG_FILE)
        # A script that loads the weights and the processor apart can leave them in two commits' folders.
        commits = [] if Path(name).expanduser().exists() else hub.snapshots(os.fspath(name))
        return family.load_folder(path, config, [*spares, *commits])
    if checkpoints := sorted(path.glob("checkpoint-*/"), key=lambda one: (len(one.name), one.name)):
        raise InputError(
            f"{name} holds no final model. Give one of its checkpoints, such as {checkpoints[-1]}."
        )
    if len(files := list(path.glob("*.pt"))) == 1:
        return whisper_openai.load_file(files[0])
    raise InputError(
        f"{name} is not a model. Give a training run's folder, a saved model's, one from transformers, "
        "an adapter's, or a .nemo, .pt or .ckpt file."
    )


def _find(name: PathLike) -> Path:
    if (path := Path(name).expanduser()).exists():
        return path
    # A Portuguese model on the Hub may be named as the .en ones are.
    is_file = path.suffix in (".ckpt", ".nemo") or (path.suffix == ".pt" and path.parent.exists())
    if not hf.is_hub_id(os.fspath(name)) or is_file:
        raise InputError(
            f"The model {name} does not exist. Give a folder, a .nemo, .pt or .ckpt file, "
            "or a Hub id such as openai/whisper-tiny."
        )
    return hub.fetch(os.fspath(name))


def _origin(name: PathLike) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(name)


def _is_checkpoint(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".ckpt"


def model_files(model: PathLike) -> list[Path]:
    """The local files and folders that belong to a MODEL argument, which no output may replace.

    Nothing is downloaded and no weights are read. What is wrong with a model is told when it is loaded.
    """
    files, names = [], [_origin(model)]
    for name in names:  # It grows by each adapter's base.
        own, places = _own_files(name)
        files += own
        for place in places:
            with suppress(InputError):
                base = native.base_of_checkpoint(place) if _is_checkpoint(place) else peft.base_of(place)
                names += [_origin(base)] if base and _origin(base) not in names else []
    return list(dict.fromkeys(files))


def _own_files(name: str) -> tuple[list[Path], list[Path]]:
    """The model's own files and folders, and those of them that may name a base model."""
    if not (path := Path(name).expanduser()).exists():
        return (hub.cache_folders(name), hub.snapshots(name)) if hf.is_hub_id(name) else ([], [])
    files = [path.absolute()]
    if (run := native.run_of(path.resolve())) is not None:
        files.append(run)
    for home in hf.homes_of(path)[1:]:
        names = [hf.GENERATION_FILE, *hf.FEATURE_FILES]
        names += ["tokenizer_config.json", *hf.tokenizer_files(hf.files_in(home))]
        files += [home / name for name in names if (home / name).is_file()]
    return files, [path]
