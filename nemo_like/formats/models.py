"""Opens whatever MODEL names, and exports a model for another runtime."""

import os
from pathlib import Path

from nemo_like.errors import InputError, require_choice
from nemo_like.files import PathLike, is_vacant, require_writable, staged_file, staged_folder
from nemo_like.formats import (
    canary_export,
    canary_import,
    hub,
    native,
    nemo_export,
    nemo_import,
    transformers_folder,
    whisper_export,
    whisper_import,
)
from nemo_like.model import Model
from nemo_like.nn.whisper_encoder import WhisperEncoder

_FILE_READERS = {".ckpt": native.load_checkpoint, ".nemo": nemo_import.load_archive}


def load_model(name: PathLike) -> Model:
    path = Path(name).expanduser()
    if not path.exists():
        if not hub.is_hub_id(os.fspath(name)) or path.suffix in _FILE_READERS:
            raise InputError(
                f"The model {name} does not exist. Give a folder, a .nemo or .ckpt file, "
                "or a Hub id such as openai/whisper-tiny."
            )
        path = hub.fetch(os.fspath(name))
    if path.is_file() and path.suffix.lower() in _FILE_READERS:
        return _FILE_READERS[path.suffix.lower()](path)
    for folder in (path, path / native.RUN_MODEL_FOLDER):
        if (folder / native.DESCRIPTION_FILE).is_file():
            return native.load_folder(folder)
    if len(archives := list(path.glob("*.nemo"))) == 1:
        return nemo_import.load_archive(archives[0])
    if (path / transformers_folder.CONFIG_FILE).is_file():
        config = transformers_folder.read_config(path / transformers_folder.CONFIG_FILE)
        return (whisper_import if config["model_type"] == "whisper" else canary_import).load_folder(
            path, config
        )
    raise InputError(
        f"{name} is not a model. Give a training run's folder, a saved model's, one from transformers, "
        "or a .nemo or .ckpt file."
    )


def require_exportable(out: Path, to: str) -> None:
    require_choice("The export target", to, ("transformers", "nemo"))
    require_writable(out)
    if not is_vacant(out):
        raise InputError(f"{out} already holds something. Export to a new or empty one.")


def export_model(model: Model, out: Path, to: str) -> Path:
    """Returns what it wrote. An archive goes inside `out`, unless that ends in .nemo."""
    require_exportable(out, to)
    if to == "nemo" and out.suffix == ".nemo" and not out.is_dir():
        with staged_file(out) as staging:
            nemo_export.write_archive(model, staging)
        return out
    with staged_folder(out) as staging:
        if to == "nemo":
            nemo_export.write_archive(model, staging / "model.nemo")
        else:
            family = whisper_export if isinstance(model.network.encoder, WhisperEncoder) else canary_export
            family.write_folder(model, staging)
    return out / "model.nemo" if to == "nemo" else out
