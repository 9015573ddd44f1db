"""Opens whatever MODEL names, and exports a model for another runtime."""

import os
from pathlib import Path

from nemo_like.errors import InputError, require_choice
from nemo_like.files import PathLike, is_vacant, require_writable, staged_folder
from nemo_like.formats import hub, native, transformers_export, transformers_import
from nemo_like.model import Model

EXPORTERS = {"transformers": transformers_export.write_folder}
RUN_MODEL_FOLDER = "model"


def load_model(name: PathLike) -> Model:
    path = Path(name).expanduser()
    if not path.exists():
        if not hub.is_hub_id(os.fspath(name)):
            raise InputError(
                f"The model {name} does not exist. Give a folder, a .ckpt file, "
                "or a Hub id such as openai/whisper-tiny."
            )
        path = hub.fetch(os.fspath(name))
    if path.is_file() and path.suffix == ".ckpt":
        return native.load_checkpoint(path)
    for folder in (path, path / RUN_MODEL_FOLDER):
        if (folder / native.DESCRIPTION_FILE).is_file():
            return native.load_folder(folder)
    if (path / transformers_import.CONFIG_FILE).is_file():
        return transformers_import.load_folder(path)
    raise InputError(
        f"{name} is not a model. Give a training run's folder, a saved model's, a Whisper folder "
        "from transformers, or a .ckpt file."
    )


def require_exportable(out: Path, to: str) -> None:
    require_choice("The export target", to, EXPORTERS)
    require_writable(out)
    if not is_vacant(out):
        raise InputError(f"{out} already holds something. Export to a new or empty folder.")


def export_model(model: Model, out: Path, to: str) -> None:
    require_exportable(out, to)
    with staged_folder(out) as staging:
        EXPORTERS[to](model, staging)
