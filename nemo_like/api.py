"""The public `load`, `transcribe` and `evaluate`, and the model that `load` returns.

Each takes the fields of `DecodeOptions` as keywords, such as `beam`, `batch_size`, `precision`, `hotwords`
and `vad`. Any other keyword in `settings` is a prompt slot, such as Canary's `pnc`.
"""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self, overload

import torch

from nemo_like.data.sources import Data
from nemo_like.devices import pick_device
from nemo_like.errors import InputError, Problem, keeping, require_choice
from nemo_like.files import PathLike, to_json
from nemo_like.formats import native
from nemo_like.formats.load import load_model
from nemo_like.inference.breakdown import find_column, with_sources
from nemo_like.inference.bulk import RowResult, joined_ranks, open_journal, transcribe_rows
from nemo_like.inference.evaluate import evaluate_rows, evaluate_saved
from nemo_like.inference.explain import explained_scores
from nemo_like.inference.inputs import Audio, as_clip, input_rows, rows_by_source
from nemo_like.inference.options import EACH, DecodeOptions, named_files, requested_slots, take_options
from nemo_like.inference.outputs import (
    SUBTITLES,
    Destination,
    choose_format,
    claim_text_file,
    files_read,
    write_results,
)
from nemo_like.inference.prepare import ready_model
from nemo_like.inference.results import Statistics, Transcript
from nemo_like.inference.results_file import ResultsFile, is_results_file
from nemo_like.inference.stream import TextStream, streaming_decoder
from nemo_like.inference.transcribe import transcribe_clips
from nemo_like.logging import quietly, warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs
from nemo_like.text.metrics import read_terms
from nemo_like.text.normalizers import NORMALIZERS


class SpeechModel(Model):
    """A speech-to-text model to transcribe with, train or save. Get one from `nemo_like.load`."""

    @overload
    def transcribe(
        self, audio: list[Any], sample_rate: int | None = None, **options: Any
    ) -> list[Transcript]: ...

    @overload
    def transcribe(self, audio: Audio, sample_rate: int | None = None, **options: Any) -> Transcript: ...

    def transcribe(
        self,
        audio: Audio | list[Any],
        sample_rate: int | None = None,
        *,
        language: str | None = None,
        target_language: str | None = None,
        **settings: Any,
    ) -> Transcript | list[Transcript]:
        """Takes a path, samples and their rate, or a list of either. Raises InputError if any fails."""
        options = take_options(settings)
        asked = requested_slots(self, language, target_language, settings)
        if isinstance(audio, list):
            clips = [as_clip(one, sample_rate, options, asked, f"audio[{i}]") for i, one in enumerate(audio)]
        else:
            clips = [as_clip(audio, sample_rate, options, asked, "audio")]
        transcripts = []
        for clip, outcome in zip(clips, transcribe_clips(self, clips, options), strict=True):
            if isinstance(outcome, Problem):
                raise InputError(str(outcome))
            if outcome.warning:
                warn(f"{clip.where}: {outcome.warning}")
            transcripts.append(outcome)
        return transcripts if isinstance(audio, list) else transcripts[0]

    def stream(
        self,
        audio: Audio,
        sample_rate: int | None = None,
        *,
        language: str | None = None,
        target_language: str | None = None,
        **settings: Any,
    ) -> TextStream:
        """Yields the text in pieces, as it is generated. `-` is standard input."""
        options = take_options(settings)
        asked = requested_slots(self, language, target_language, settings)
        clip = as_clip(audio, sample_rate, options, asked, "audio")
        return TextStream(streaming_decoder(self, options), clip)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Without `overwrite`, `folder` must be new, empty, or hold an unchanged earlier `save`."""
        # A model of our own format may be loaded, trained and saved in one place.
        is_saved = Path(folder, native.DESCRIPTION_FILE).expanduser().is_file()
        outputs = Outputs(
            "save", () if is_saved else files_read(self, [], [], with_text=False), overwrite=overwrite
        )
        with outputs.folder(outputs.claim_folder(folder)) as staging:
            native.write_folder(self, staging)

    def to(self, device: str | torch.device) -> Self:
        self.network.to(pick_device(device))
        return self


def load(
    model: PathLike, *, device: str | torch.device = "auto", adapter: PathLike | None = None
) -> SpeechModel:
    """`model` is a Hub id, a run's, saved, transformers or adapter folder, or a .nemo, .pt or .ckpt file.

    `adapter` is merged into `model`, whichever base it names itself.
    """
    device = pick_device(device)
    return SpeechModel(**vars(load_model(model, adapter))).to(device)


class Results(list[dict[str, Any]]):
    """The result rows of `transcribe` in input order. `statistics` has the figures that `--stats` writes."""

    def __init__(self, rows: Iterable[dict[str, Any]], statistics: dict[str, Any]) -> None:
        super().__init__(rows)
        self.statistics = statistics


def transcribe(
    model: SpeechModel | PathLike,
    inputs: Data | list[Data],
    *,
    format: str | None = None,
    output: PathLike | None = None,
    timestamps: str | None = None,
    frames: PathLike | None = None,
    stats: PathLike | None = None,
    overwrite: bool = False,
    language: str | None = None,
    target_language: str | None = None,
    device: str | None = None,
    on_batch: Callable[[dict[int, dict[str, Any]]], None] | None = None,
    quiet: bool = False,
    distributed: bool = False,
    **settings: Any,
) -> Results:
    """One result for each file or row, in order. One that failed has `error` in place of `pred_text`.

    `on_batch` is given the results that each batch finishes, by their places in that order. With
    `distributed`, the processes of torchrun share the rows, and all of them must make this call.
    """
    format, is_timed = choose_format(format, output), timestamps is not None
    # Subtitles are cut by the times of words, and sheets by those of segments.
    timestamps = "word" if format in SUBTITLES else timestamps or ("segment" if frames else None)
    named = named_files(settings)
    options = take_options(settings, timestamps=timestamps)
    sources = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if stats and output and Path(stats).expanduser().resolve() == Path(output).expanduser().resolve():
        raise InputError(f"--stats and --output are both {stats}. Give each a file of its own.")

    def as_dict(result: RowResult) -> dict[str, Any]:
        return result.to_dict(with_words=timestamps == "word")

    def report(done: dict[int, RowResult]) -> None:
        if on_batch is not None:
            on_batch({index: as_dict(result) for index, result in done.items()})

    with quietly(quiet), joined_ranks(distributed) as ranks, input_rows(sources, with_text=False) as rows:
        read = itertools.chain(named, files_read(model, sources, rows, with_text=False))
        outputs = Outputs("transcribe", read, overwrite=overwrite or ranks.rank > 0)
        destination = Destination(outputs, rows, output, format, frames)
        stats_path = None if stats is None else claim_text_file(outputs, stats)
        loaded, statistics = ready_model(model, ranks.device(device)), Statistics()
        overrides = requested_slots(loaded, language, target_language, settings)
        destination.make_folder()
        with open_journal(destination.path, loaded, options, overrides, ranks) as journal:
            outcomes = transcribe_rows(
                loaded,
                rows,
                options,
                overrides=overrides,
                statistics=statistics,
                journal=journal,
                ranks=ranks,
                on_batch=report,
            )
            results = Results(map(as_dict, outcomes), statistics.to_dict())
            if ranks.rank == 0:
                destination.write(results, is_timed=is_timed, has_turns=options.channel == EACH)
    if stats_path is not None and ranks.rank == 0:
        with keeping(results):
            outputs.write_lines(stats_path, [to_json(results.statistics, indent=2)])
    return results


def evaluate(
    model: SpeechModel | PathLike,
    data: Data | list[Data] | None = None,
    *,
    against: SpeechModel | PathLike | None = None,
    by: str | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    terms: PathLike | None = None,
    normalizer: str = "auto",
    language: str | None = None,
    target_language: str | None = None,
    device: str | None = None,
    quiet: bool = False,
    distributed: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """The object that `nemo-like evaluate --json` prints. `output` receives each row's result.

    `model` and `against` may each be a file of results. With no `data`, `model`'s own rows are scored.
    """
    named = [*named_files(settings), *filter(None, [terms])]
    options = take_options(settings)
    require_choice("normalizer", normalizer, NORMALIZERS)
    term_list = None if terms is None else read_terms(Path(terms).expanduser())
    sources = list(data) if isinstance(data, list | tuple) else [] if data is None else [data]
    given = [model] if against is None else [model, against]
    if not sources and not all(map(is_results_file, given)):
        raise InputError(
            "A model needs DATA, the speech to transcribe. Only results files are scored without."
        )
    with quietly(quiet), joined_ranks(distributed) as ranks, rows_by_source(sources) as listed:
        files = {
            i: ResultsFile(Path(one).expanduser()) for i, one in enumerate(given) if is_results_file(one)
        }
        if not sources:
            listed = [(str(model), [saved.row for saved in files[0].results])]
        rows = with_sources(listed, by)
        column = None if by is None else find_column(rows, by)
        read = itertools.chain(named, files_read(model, sources, rows, with_text=True))
        read = itertools.chain(read, files_read(against, [], [], with_text=True))
        outputs = Outputs("evaluate", read, overwrite=overwrite or ranks.rank > 0)
        path = None if output is None else claim_text_file(outputs, output)

        # What is wrong with either side is told before any audio is decoded.
        asked, done = {"source_lang": language, "target_lang": target_language}, {}
        for i, file in files.items():
            own_rows = i == 0 and not sources
            done[i] = evaluate_saved(file, rows, normalizer=normalizer, overrides=asked, are_its_own=own_rows)
        models = {
            i: one if isinstance(one, Model) else load_model(one)
            for i, one in enumerate(given)
            if i not in files
        }
        slots = {i: requested_slots(one, language, target_language, settings) for i, one in models.items()}
        if not models and (settings or options != DecodeOptions()):
            warn("nothing is decoded, so the options for decoding have no effect.")
        for i in slots:  # One that was loaded here has its device to itself, and is then freed.
            place = ranks.device(device) or (None if isinstance(given[i], Model) else "auto")
            done[i] = evaluate_rows(
                ready_model(models.pop(i), place),
                rows,
                options,
                normalizer=normalizer,
                overrides=slots[i],
                stage="Evaluating the other model" if i else "Evaluating",
                ranks=ranks,
            )
        scores = explained_scores(done[0], done.get(1), column, term_list)
        if path is not None and ranks.rank == 0:
            with keeping(scores):
                write_results(outputs, path, list(done[0].result_rows()), "jsonl")
    return scores
