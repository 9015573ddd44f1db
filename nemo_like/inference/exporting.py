"""`export`: refuses what cannot work, then writes the model, checks it, describes it and uploads it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nemo_like.data.sources import Data
from nemo_like.errors import InputError
from nemo_like.formats import exports, hub_upload
from nemo_like.formats.ctranslate2_export import language_codes
from nemo_like.formats.model_card import CARD_FILE, model_card
from nemo_like.formats.provenance import Provenance
from nemo_like.inference import export_report
from nemo_like.inference.check_audio import bundled_audio, choose_audio
from nemo_like.inference.comparison import compare
from nemo_like.inference.inputs import input_rows
from nemo_like.inference.options import requested_slots
from nemo_like.inference.runtimes import runtime_of
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs
from nemo_like.text.protocols import Slots
from nemo_like.text.whisper_prompt import WhisperPrompt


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
    exports.require_representable(model, to)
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
        return model_card(model, provenance, to, example, list(export_report.findings(report)), name=push)

    with ExitStack() as stack:
        if isinstance(check, bool):
            audio = bundled_audio(slots) if check else None
        else:
            rows = stack.enter_context(input_rows([check], with_text=True))
            overrides, lost = requested_slots(model, language, None, {}), {*model.prompt.languages} - {*codes}
            audio = choose_audio(model, rows, overrides, runtime.long_seconds, lost)
        repo = None if push is None else hub_upload.open_repository(push, public=public)
        written = exports.write_export(model, outputs, out, to, {CARD_FILE: card()})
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
    for caution in export_report.cautions(report):
        warn(caution)
    if repo is not None:
        if "error" in report:
            raise InputError(f"{out} was not uploaded, since it did not run. --no-check uploads it untried.")
        if provenance.has_base and provenance.licence is None:
            warn("the base model's licence is not known, so the card names none. Add it before you share.")
        # The folder may hold other files, which are not for sharing.
        files = {file.name: file for file in outputs.written} if out.is_dir() else {"model.nemo": out}
        hub_upload.upload(repo, {**files, CARD_FILE: card().encode()}, out)
    return written
