"""Writes a model for another runtime."""

from collections.abc import Mapping
from pathlib import Path

from nemo_like.errors import require_choice
from nemo_like.files import PathLike
from nemo_like.formats import canary_export, ctranslate2_export, nemo_export, whisper_export
from nemo_like.model import Model
from nemo_like.nn.whisper_encoder import WhisperEncoder
from nemo_like.overwriting import Outputs

TARGETS = ("transformers", "nemo", "ctranslate2")


def _is_archive(out: Path, to: str) -> bool:
    return to == "nemo" and out.suffix == ".nemo" and not out.is_dir()


def claim_export(outputs: Outputs, out: PathLike, to: str) -> Path:
    """Refuses what can be refused before the model is read."""
    require_choice("The export target", to, TARGETS)
    if to == "ctranslate2":
        ctranslate2_export.require_installed()
    return outputs.claim_file(out) if _is_archive(Path(out).expanduser(), to) else outputs.claim_folder(out)


def _is_whisper(model: Model) -> bool:
    return isinstance(model.network.encoder, WhisperEncoder)


def require_representable(model: Model, to: str) -> None:
    if to == "nemo":
        nemo_export.require_representable(model)
    elif to == "ctranslate2":
        ctranslate2_export.require_representable(model)
    elif _is_whisper(model):
        whisper_export.whisper_parts(model, to)
    else:
        canary_export.require_representable(model)


def write_export(model: Model, outputs: Outputs, out: Path, to: str, texts: Mapping[str, str]) -> Path:
    """Returns what it wrote. An archive goes inside `out`, with `texts`, unless that ends in .nemo."""
    if _is_archive(out, to):
        with outputs.file(out) as staging:
            nemo_export.write_archive(model, staging)
        return out
    with outputs.folder(out) as staging:
        if to == "nemo":
            nemo_export.write_archive(model, staging / "model.nemo")
        elif to == "ctranslate2":
            ctranslate2_export.write_folder(model, staging)
        else:
            (whisper_export if _is_whisper(model) else canary_export).write_folder(model, staging)
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8", newline="\n")
    return out / "model.nemo" if to == "nemo" else out
