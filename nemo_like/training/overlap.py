"""Warns of what the rows that are scored share with the training rows, which flatters the model."""

import numpy as np

from nemo_like.data.overlap import AudioIndex
from nemo_like.logging import counted, is_first_process, warn
from nemo_like.training.corpus import Corpus


def _is_among(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Sorts `known`, in place."""
    known.sort()
    return (known[np.searchsorted(known, wanted).clip(max=len(known) - 1)] == wanted) & (wanted != 0)


def warn_of_overlap(train: Corpus, train_rows: np.ndarray, scored: Corpus, scored_rows: np.ndarray) -> None:
    """`scored` is data.val or data.test, or `train` itself if rows were held out of it."""

    def shares(name: str) -> np.ndarray:
        # A window hides its clips and sentences, so look at the rows that it was made from.
        is_windowed = scored is not train and len(train.original) != len(train.collection)
        known = (
            np.array(train.original.column(name))
            if is_windowed
            else train.collection.column(name)[train_rows]
        )
        return _is_among(scored.collection.column(name)[scored_rows], known)

    sounds = scored.survey.columns["sound"][scored_rows], train.survey.columns["sound"][train_rows]
    same_audio = _is_among(*sounds) | shares("clip")
    kinds = {"audio": same_audio, "recording": shares("recording") & ~same_audio}
    kinds |= {"speaker": shares("speaker"), "sentence": shares("sentence")}
    found = [
        f"{is_shared.sum():,} their {kind} (first {scored[int(scored_rows[is_shared.argmax()])].where})"
        for kind, is_shared in kinds.items()
        if is_shared.any()
    ]
    if found and is_first_process():
        setting, noun = ("data.test", "test") if scored.setting == "data.test" else ("data.val", "validation")
        warn(
            f"some of the {counted(len(scored_rows), f'{noun} row')} are like training rows, which flatters "
            f"the model. They share: {'; '.join(found)}. For figures that hold for new speech, give a "
            f"{setting} of other recordings and speakers."
        )


def warn_of_validating_on(scored: dict[str, AudioIndex], val: Corpus) -> None:
    """`scored` is the audio of data.test and the general speech, by their settings."""
    for setting, index in scored.items() if is_first_process() else ():
        rows = (val[number] for number in val.usable.tolist())
        if shared := [row.where for row in rows if index.find(row.cut)]:
            warn(
                f"{setting} has the audio of {counted(len(shared), 'validation row')}, first {shared[0]}. "
                f"The model is chosen on those, which flatters it. Give a {setting} of other recordings."
            )
