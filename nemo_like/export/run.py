"""Writes a model for another runtime."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nemo_like.data.sources import Data
from nemo_like.errors import InputError, require_choice
from nemo_like.export.model_card import CARD_FILE, model_card
from nemo_like.export.report import cautions, findings
from nemo_like.export.runtime import runtime_of
from nemo_like.export.verify import bundled_audio, choose_audio, compare
from nemo_like.files import PathLike
from nemo_like.formats import (
    canary_export,
    ctranslate2_export,
    hub,
    nemo_export,
    whisper_export,
)
from nemo_like.formats.ctranslate2_export import language_codes
from nemo_like.formats.provenance import Provenance
from nemo_like.inference.inputs import input_rows
from nemo_like.inference.options import requested_slots
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.whisper_encoder import WhisperEncoder
from nemo_like.overwriting import Outputs
from nemo_like.text.prompt import Slots
from nemo_like.text.whisper import WhisperPrompt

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


def _usual_slots(model: Model, provenance: Provenance, codes: dict[str, str], language: str | None) -> Slots:
    """The prompt that the model was most likely trained for, so that the call shown is the one to use."""
    added = list(model.prompt.added) if isinstance(model.prompt, WhisperPrompt) else []
    trained = provenance.report.get("main_prompt") or {}
    if language is None and trained.get("source_lang") in codes:
        return model.prompt.resolve({key: trained.get(key) for key in ("source_lang", "target_lang", "pnc")})
    likeliest = next(code for code in (model.prompt.default_language, *added, "en", *codes) if code in codes)
    slots = model.prompt.resolve({"source_lang": language or likeliest})
    if slots["source_lang"] not in codes:
        raise InputError(f"This export would lend the code {language} to an added language. Choose another.")
    return slots


def _warn_of_window(model: Model, out: Path, to: str) -> None:
    if model.window == "fit" and "full" in model.network.encoder.windows:
        how = f"`nemo-like evaluate {out} DATA`" if to == "transformers" else "`--check DATA`"
        warn(
            f"this model was chosen with the fitted window, and {to} always pads to the full one, "
            f"which can be less accurate. {how} measures it that way."
        )


def export_checked(
    model: Model,
    provenance: Provenance,
    outputs: Outputs,
    out: Path,
    to: str,
    *,
    check: Data | bool,
    language: str | None,
    device: str,
    push: str | None,
    public: bool,
    on_report: Callable[[dict[str, Any]], None],
) -> Path:
    require_representable(model, to)
    runtime = runtime_of(model, to, device)
    codes = language_codes(model) if to == "ctranslate2" else {code: code for code in model.prompt.languages}
    slots = _usual_slots(model, provenance, codes, language)
    report: dict[str, Any] = {
        "runtime": runtime.name,
        "runtime_title": runtime.title(),
        "padding": runtime.padding,
        "language_codes": {ours: theirs for ours, theirs in codes.items() if ours != theirs},
        "is_tuned_whisper": isinstance(model.prompt, WhisperPrompt)
        and bool(provenance.report)
        and not provenance.report.get("replay_seconds"),
    }

    def card() -> str:
        location = "model.nemo" if to == "nemo" else push or "path/to/this/folder"
        example = runtime_of(model, to, "cpu").example(location, slots)
        return model_card(model, provenance, to, example, list(findings(report)), name=push)

    with ExitStack() as stack:
        if isinstance(check, bool):
            audio = bundled_audio(slots) if check else None
        else:
            rows = stack.enter_context(input_rows([check], with_text=True))
            overrides, lost = requested_slots(model, language, None, {}), {*model.prompt.languages} - {*codes}
            audio = choose_audio(model, rows, overrides, runtime.long_seconds, lost)
        repo = None if push is None else hub.open_repository(push, public=public)
        written = write_export(model, outputs, out, to, {CARD_FILE: card()})
        if audio is None:
            report["skipped"] = "the check was turned off."
        else:
            report |= compare(model, runtime, str(written), audio)
    slots = report.pop("slots", slots)
    if out.is_dir():
        outputs.write_lines(out / CARD_FILE, card().splitlines())
    on_report(report | {"path": str(written), "example": runtime.example(str(written), slots)})
    if report.get("clips", {}).get("our_wer") is None:
        _warn_of_window(model, out, to)
    for caution in cautions(report):
        warn(caution)
    if repo is not None:
        if "error" in report:
            raise InputError(f"{out} was not uploaded, since it did not run. --no-check uploads it untried.")
        if provenance.has_base and provenance.licence is None:
            warn("the base model's licence is not known, so the card names none. Add it before you share.")
        # The folder may hold other files, which are not for sharing.
        files = {file.name: file for file in outputs.written} if out.is_dir() else {"model.nemo": out}
        hub.upload(repo, {**files, CARD_FILE: card().encode()}, out)
    return written
