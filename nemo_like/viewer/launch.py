"""Opens the sources and models that the viewer is started with."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from nemo_like.api import SpeechModel, load
from nemo_like.data.sources import Data, SourceSpec, open_source, parse_source
from nemo_like.data.sources.json_rows import looks_like_json
from nemo_like.data.sources.manifest import MANIFEST_SUFFIXES
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.inference.options import DecodeOptions
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.edits import default_path
from nemo_like.viewer.predictions import ModelPredictor, Predictor, ResultsFile


def _labels(specs: Sequence[SourceSpec]) -> list[str]:
    def label(spec: SourceSpec, name: object) -> str:
        return " · ".join(filter(None, [str(name), spec.subset, spec.split]))

    short = [label(spec, spec.label) for spec in specs]
    shared = {name for name, count in Counter(short).items() if count > 1}
    labels = [
        label(spec, spec.path) if name in shared else name for spec, name in zip(specs, short, strict=True)
    ]
    if twice := [name for name, count in Counter(labels).items() if count > 1]:
        raise InputError(f"{twice[0]} is given twice. Give each source once.")
    return labels


def open_corpora(sources: Sequence[Data], language: str | None, edits: PathLike | None) -> list[Corpus]:
    specs = []
    for spec in map(parse_source, sources):
        splits = [name.strip() for name in spec.split.split(",")] if spec.split else [None]
        specs += [
            dataclasses.replace(spec, split=split, language=language or spec.language, is_unsifted=True)
            for split in splits
        ]
    if not specs:
        raise InputError("There is nothing to view. Give a manifest, a folder or another source.")
    if edits is not None and len(specs) > 1:
        raise InputError("--edits names the file of one source. Give one source and split, or leave it out.")
    opened = [open_source(spec, with_text=True) for spec in specs]
    # A split has the same name and edits whether it was asked for or is the default.
    specs = [dataclasses.replace(source.spec, split=source.split) for source in opened]
    corpora = []
    for source, spec, label in zip(opened, specs, _labels(specs), strict=True):
        path = default_path(spec) if edits is None else Path(edits).expanduser().absolute()
        corpora.append(corpus := Corpus(source, label, path))
        # A source that cannot be read at all is refused now. A Hub stream would take a while to answer.
        if "://" not in str(spec.path):
            next(corpus.records(), None)
    return corpora


def is_results_file(path: Path) -> bool:
    return path.suffix.lower() in MANIFEST_SUFFIXES or (path.is_file() and looks_like_json(path))


def open_predictors(
    given: Sequence[SpeechModel | PathLike], options: DecodeOptions, device: str | None
) -> list[Predictor]:
    if len(given) > 2:
        raise InputError(f"The viewer compares two models or results files, and {len(given)} are given.")
    predictors: list[Predictor] = []
    for item in given:
        if isinstance(item, SpeechModel):
            name = f"model {len(predictors) + 1}" if len(given) > 1 else "model"
            predictors.append(ModelPredictor(name, item if device is None else item.to(device), options))
            continue
        path = Path(item).expanduser()
        name = "/".join(path.parts[-2:]) or str(item)
        if is_results_file(path):
            predictors.append(ResultsFile(name, path))
        else:
            predictors.append(ModelPredictor(name, load(item, device=device or "auto"), options))
    return predictors


def own_results(corpora: Sequence[Corpus]) -> list[Path]:
    """The one source, if it is itself a results file."""
    path = corpora[0].source.path
    if len(corpora) > 1 or not path.is_file() or not is_results_file(path):
        return []
    first = (record for _, (_, record) in zip(range(20), corpora[0].records(), strict=False))
    return [path] if any(isinstance(record.fields.get("pred_text"), str) for record in first) else []
