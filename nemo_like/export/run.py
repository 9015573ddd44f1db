"""`export`: refuses what cannot work, then writes the model, checks it, describes it and uploads it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_like.data.sources import Data, open_source
from nemo_like.data.sources.reading import source_files
from nemo_like.devices import pick_device
from nemo_like.errors import InputError, require_choice
from nemo_like.export.ctranslate2 import FasterWhisper
from nemo_like.export.model_card import CARD_FILE, Provenance, model_card, provenance_of
from nemo_like.export.nemo import Nemo
from nemo_like.export.openai import OpenAiWhisper
from nemo_like.export.report import cautions, describe, findings
from nemo_like.export.runtime import Runtime
from nemo_like.export.sherpa.canary import SherpaCanary
from nemo_like.export.sherpa.whisper import SherpaWhisper
from nemo_like.export.transformers import TransformersCanary, TransformersWhisper
from nemo_like.export.verify import CheckAudio, bundled_audio, choose_audio, compare
from nemo_like.export.whisper_cpp import WhisperCpp
from nemo_like.files import PathLike
from nemo_like.formats import hub
from nemo_like.formats.families import family_of
from nemo_like.inference.inputs import input_rows
from nemo_like.inference.options import requested_slots
from nemo_like.inference.outputs import files_read
from nemo_like.inference.prepare import ready_model
from nemo_like.logging import notice, quietly, warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs
from nemo_like.text.prompt import Slots

RUNTIMES: tuple[type[Runtime], ...] = (
    TransformersWhisper,
    TransformersCanary,
    Nemo,
    FasterWhisper,
    WhisperCpp,
    OpenAiWhisper,
    SherpaWhisper,
    SherpaCanary,
)
_ALIASES = {"faster-whisper": "ctranslate2"}


def _notify(report: dict[str, Any]) -> None:
    for line in describe(report):
        notice(line)


def export(
    model: Model | PathLike,
    out: PathLike,
    *,
    to: str,
    quantize: str | None = None,
    overwrite: bool = False,
    check: Data | bool = True,
    language: str | None = None,
    device: str = "cpu",
    push: str | None = None,
    public: bool = False,
    quiet: bool = False,
    on_report: Callable[[dict[str, Any]], None] = _notify,
) -> Path:
    """Writes `model` for another runtime, and returns the folder or archive.

    It is then run there and compared with ours: on the data in `check`, or on a bundled clip if that is True.
    `on_report` is given what was found. `quantize` names a smaller number format that the runtime has, and
    `push` a Hub repository to upload it to.
    """
    candidates = runtimes_for(to, quantize)
    chosen, checked = pick_device(device), [] if isinstance(check, bool) else [check]
    data_files = (path for data in checked for path in source_files(open_source(data, with_text=True)))
    read = itertools.chain(files_read(model, [], [], with_text=True), data_files)
    outputs = Outputs(f"export --to {candidates[0].target}", read, overwrite=overwrite)
    # All that can be refused before the model is read.
    candidates[0].require_writer()
    out = outputs.claim_file(out) if _is_lone_file(candidates[0], out) else outputs.claim_folder(out)
    if push is not None:
        hub.require_repository_name(push)
    elif public:
        raise InputError("--public is about a repository. Name one with --push.")

    with quietly(quiet):
        loaded = ready_model(model, None if isinstance(model, Model) else chosen)
        provenance, runtime = provenance_of(model), runtime_of(loaded, to, quantize)
        slots = _usual_slots(loaded, provenance, runtime.language_codes(), language)
        report = _new_report(runtime, provenance)

        with _check_audio(runtime, check, language, slots) as audio:
            repo = None if push is None else hub.open_repository(push, public=public)
            written = _write(runtime, outputs, out, _card(runtime, provenance, report, slots, push))
            if audio is None:
                report["skipped"] = "the check was turned off."
            else:
                weights = [file for file in outputs.written if file.name != CARD_FILE]
                report |= compare(runtime, str(written), weights, str(chosen), audio)

        slots = report.pop("slots", slots)
        card = _card(runtime, provenance, report, slots, push)
        if out.is_dir():
            outputs.write_lines(out / CARD_FILE, card.splitlines())
        on_report(
            report | {"path": str(written), "example": runtime.example(str(written), str(chosen), slots)}
        )
        _warn(runtime, report, out)
        if repo is not None:
            if "error" in report:
                raise InputError(
                    f"{out} was not uploaded, since it did not run. --no-check uploads it untried."
                )
            if provenance.has_base and provenance.licence is None:
                warn(
                    "the base model's licence is not known, so the card names none. Add it before you share."
                )
            # The folder may hold other files, which are not for sharing.
            files = (
                {file.name: file for file in outputs.written}
                if out.is_dir()
                else {str(runtime.file_name): out}
            )
            hub.upload(repo, {**files, CARD_FILE: card.encode()}, out)
        return written


def runtimes_for(to: str, quantize: str | None) -> list[type[Runtime]]:
    """Those that `--to` names, one for each family. Raises InputError if they lack that quantisation."""
    require_choice("The export target", to, [*dict.fromkeys(one.target for one in RUNTIMES), *_ALIASES])
    candidates = [runtime for runtime in RUNTIMES if runtime.target == _ALIASES.get(to, to)]
    if quantize is None:
        return candidates
    if not candidates[0].quantizations:
        others = dict.fromkeys(f"--to {one.target}" for one in RUNTIMES if one.quantizations)
        raise InputError(
            f"--to {to} keeps the weights whole. Leave out --quantize, or use {' or '.join(others)}."
        )
    require_choice(f"With --to {to}, --quantize", quantize, candidates[0].quantizations)
    return candidates


def runtime_of(model: Model, to: str, quantize: str | None = None) -> Runtime:
    """The runtime for this model. Raises InputError if it cannot hold the model."""
    candidates, family = runtimes_for(to, quantize), family_of(type(model.network.encoder))
    # A runtime of another family refuses the model, and says why.
    runtime = next((one for one in candidates if isinstance(family, one.family)), candidates[-1])
    chosen = runtime(model, quantize)
    chosen.require_representable()
    return chosen


def _is_lone_file(runtime: type[Runtime], out: PathLike) -> bool:
    path = Path(out).expanduser()
    return (
        runtime.file_name is not None and path.suffix == Path(runtime.file_name).suffix and not path.is_dir()
    )


def _usual_slots(model: Model, provenance: Provenance, codes: dict[str, str], language: str | None) -> Slots:
    """The prompt that the model was most likely trained for, so that the call shown is the one to use."""
    trained = provenance.report.get("main_prompt") or {}
    if language is None and trained.get("source_lang") in codes:
        return model.prompt.resolve({key: trained.get(key) for key in ("source_lang", "target_lang", "pnc")})
    candidates = (model.prompt.default_language, *model.prompt.added_languages, "en", *codes)
    likeliest = next(code for code in candidates if code in codes)
    slots = model.prompt.resolve({"source_lang": language or likeliest})
    if slots["source_lang"] not in codes:
        raise InputError(f"This export would lend the code {language} to an added language. Choose another.")
    return slots


def _new_report(runtime: Runtime, provenance: Provenance) -> dict[str, Any]:
    lacks_replay = bool(provenance.report) and not provenance.report.get("replay_seconds")
    return {
        "runtime": runtime.name,
        "runtime_title": runtime.title(),
        "precision": runtime.quantize or runtime.precision,
        "padding": runtime.padding,
        "notes": runtime.notes(),
        "takes_long_recordings": bool(runtime.long_seconds),
        "language_codes": {
            ours: theirs for ours, theirs in runtime.language_codes().items() if ours != theirs
        },
        "languages_left_out": sorted(set(runtime.model.prompt.languages) - runtime.language_codes().keys()),
        "is_tuned_whisper": runtime.model.prompt.decodes_sequentially and lacks_replay,
    }


@contextmanager
def _check_audio(
    runtime: Runtime, check: Data | bool, language: str | None, slots: Slots
) -> Iterator[CheckAudio | None]:
    if isinstance(check, bool):
        yield bundled_audio(slots) if check else None
        return
    with input_rows([check], with_text=True) as rows:
        yield choose_audio(runtime, rows, requested_slots(runtime.model, language, None, {}))


def _card(
    runtime: Runtime, provenance: Provenance, report: dict[str, Any], slots: Slots, repo: str | None
) -> str:
    location = runtime.file_name or (runtime.loads_from_hub and repo) or "path/to/this/folder"
    example = runtime.example(location, "cpu", slots)
    return model_card(runtime, provenance, example, list(findings(report)), name=repo)


def _write(runtime: Runtime, outputs: Outputs, out: Path, card: str) -> Path:
    """Returns what the runtime loads. A folder gets the card too, so that it is whole before its check."""
    if _is_lone_file(type(runtime), out):
        with outputs.file(out) as staging:
            runtime.write(staging)
        return out
    with outputs.folder(out) as staging:
        runtime.write(staging / (runtime.file_name or ""))
        (staging / CARD_FILE).write_text(card, encoding="utf-8", newline="\n")
    return out / (runtime.file_name or "")


def _warn(runtime: Runtime, report: dict[str, Any], out: Path) -> None:
    model, is_scored = runtime.model, report.get("clips", {}).get("our_wer") is not None
    if not is_scored and model.window != runtime.window:
        how = f"`nemo-like evaluate {out} DATA`" if runtime.loads_as_model else "`--check DATA`"
        warn(
            f"this model was chosen with the fitted window, and {runtime.target} always pads to the full "
            f"one, which can be less accurate. {how} measures it that way."
        )
    for caution in cautions(report):
        warn(caution)
