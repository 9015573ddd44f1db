"""Which rows a run trains, validates and tests on, and whether their text is true or a teacher's."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nemo_like.data.config import DataSettings
from nemo_like.data.corpus import Corpus, warn_of_overlap, warn_of_validating_on
from nemo_like.data.cuts import Row
from nemo_like.data.index import RowIndex
from nemo_like.data.overlap import AudioIndex
from nemo_like.data.split import hold_out, hold_out_test, num_val_rows
from nemo_like.errors import InputError
from nemo_like.logging import counted, notice

TWO_TEST_SETS = "data.test and data.test_share each give a test set. Remove one."


@dataclass(frozen=True)
class Subset:
    """Some usable rows of a corpus, by their sorted numbers."""

    corpus: Corpus
    rows: np.ndarray
    # `speaker`, `recording` or `row`, if they were held out of data.train.
    held_out_by: str | None = None

    def __iter__(self) -> Iterator[Row]:
        return (self.corpus[number] for number in self.rows.tolist())

    @property
    def measure(self) -> str:
        """What a score on them is: `wer`, or `agreement` if any has a teacher's label for its text."""
        return "agreement" if len(self.corpus.with_origin(self.rows, "label")) else "wer"


class SyntheticSpeech(NamedTuple):
    """The spoken `data.text`. It is trained and validated on beside the user's rows, and never held out."""

    train: RowIndex
    val: RowIndex


class Corpora:
    """A run's `train`, `val` and `test`. `held_out` has those rows of data.train that are not trained on.

    `make` is `Corpus` with its model filled in. The audio of `scored` is kept out of training. `language` is
    for rows that name none, and `is_detected` says that nobody gave it.
    """

    def __init__(
        self,
        make: Callable[..., Corpus],
        settings: DataSettings,
        indexes: Mapping[str, RowIndex | None],
        synthetic: SyntheticSpeech | None,
        scored: Mapping[str, AudioIndex],
        *,
        language: str | None,
        is_detected: bool,
        seed: int,
    ) -> None:
        own_train, own_val, own_test = indexes["train"], indexes["val"], indexes["test"]
        if (index := _joined("data.train", own_train, synthetic and synthetic.train)) is None:
            raise InputError("data.train has no rows. Give a manifest or a folder of audio.")
        corpus = make(index, language=language, is_detected=is_detected, training=settings, scored=scored)
        make_scored = partial(make, language=corpus.language, is_detected=corpus.is_detected)

        rows, synthetic_rows = _own_and_synthetic(corpus, own_train)
        self.held_out: dict[str, Subset] = {}
        if settings.test_share:
            if own_test is not None:
                raise InputError(TWO_TEST_SETS)
            rows, self.held_out["test"] = _take_test(corpus, rows, settings.test_share, seed)
        if own_val is None and own_train is not None:
            rows, self.held_out["val"] = _take_val(corpus, rows, seed)
        self.train = Subset(corpus, np.concatenate([rows, synthetic_rows]))
        self.recorded_seconds = float(corpus.index.column("duration")[rows].sum())

        if (held := self.held_out.get("val")) is not None and synthetic is None:
            self.val = held
        else:
            own_val = own_val if held is None else _as_index("data.val", held)
            val = make_scored(_joined("data.val", own_val, synthetic and synthetic.val))
            own_rows, synthetic_rows = _own_and_synthetic(val, own_val)
            rows = np.concatenate([_truest(val, own_rows), synthetic_rows])
            self.val = Subset(val, rows, None if held is None else held.held_out_by)
            warn_of_validating_on(scored, val)
        self.test = self.held_out.get("test")
        if own_test is not None:
            test = make_scored(own_test)
            self.test = Subset(test, _truest(test, test.usable))

        # Synthetic speech is meant to share its voices with training.
        own_val_rows = held.rows if held else _own_and_synthetic(self.val.corpus, own_val, self.val.rows)[0]
        warn_of_overlap(corpus, self.train.rows, (held or self.val).corpus, own_val_rows, "data.val")
        if self.test is not None:
            warn_of_overlap(corpus, self.train.rows, self.test.corpus, self.test.rows, "data.test")

    @property
    def distinct(self) -> list[Corpus]:
        """Each corpus once. Rows that were held out are in that of training."""
        return list(dict.fromkeys(one.corpus for one in (self.train, self.val, self.test) if one is not None))


def _joined(setting: str, own: RowIndex | None, synthetic: RowIndex | None) -> RowIndex | None:
    if own is None or synthetic is None:
        return synthetic if own is None else own
    return RowIndex(setting, [*own.sources, *synthetic.sources])


def _own_and_synthetic(
    corpus: Corpus, own: RowIndex | None, rows: np.ndarray | None = None
) -> list[np.ndarray]:
    """Divides `rows`, or all usable ones, after the sources that came from `own`."""
    rows = corpus.usable if rows is None else rows
    return np.split(
        rows, [np.searchsorted(rows, corpus.index.starts[0 if own is None else len(own.sources)])]
    )


def _as_index(setting: str, subset: Subset) -> RowIndex:
    corpus = subset.corpus
    each = np.split(subset.rows, np.cumsum(corpus.counts(subset.rows))[:-1])
    sources = [
        source.with_rows(
            [corpus[number] for number in own.tolist()], "held out", own.tolist(), corpus.language
        )
        for source, own in zip(corpus.index.sources, each, strict=True)
        if len(own)
    ]
    return RowIndex(setting, sources)


def _truest(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    """Those with true text, if there are any. An error rate on a mix with labels would mean nothing."""
    true = corpus.with_origin(rows, "own", "mended")
    if 0 < len(true) < len(rows):
        notice(f"{corpus.setting}: only the {counted(len(true), 'row')} with true text are scored.")
    return true if len(true) else rows


# Holding out


def _take_val(corpus: Corpus, rows: np.ndarray, seed: int) -> tuple[np.ndarray, Subset]:
    """The rows that are left, and those to validate on."""
    _require_divisible(corpus, rows, "data.val")
    pool = _pool(corpus, rows, size := num_val_rows(len(rows)))
    places, unit = hold_out(*_groups(corpus, pool), seed, size)
    held = _truest(corpus, pool[places])
    left = rows[~np.isin(rows, held)]
    # A teacher may have labelled the whole of a recording, of which these are transcribed segments.
    labels = corpus.with_origin(left, "label", "mended")
    if len(pool) < len(rows) and len(shared := _with_audio_of(corpus, labels, held)):
        left, corpus.stats.filtered["data.val"] = np.setdiff1d(left, shared), len(shared)
        notice(f"data.train: left out {counted(len(shared), 'label')} whose audio is validated on.")
    # Rows outside the pool can be of the same speaker or recording, and are too useful to leave out.
    is_shared = unit != "row" and len(pool) < len(rows) and _shares(corpus, unit, left, held).any()
    return left, Subset(corpus, held, "row" if is_shared else unit)


def _take_test(corpus: Corpus, rows: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, Subset]:
    """The rows that are left, which share no audio with those to test on, nor the unit that was held out."""
    _require_divisible(corpus, rows, "data.test")
    pool = _pool(corpus, rows, size := max(1, round(len(rows) * share)))
    places, unit = hold_out_test(*_groups(corpus, pool), seed, size)
    held = _truest(corpus, pool[places])
    kinds = ["clip", "copy", *[unit] * (unit != "row")]
    left = rows[~np.isin(rows, held) & ~np.any([_shares(corpus, kind, rows, held) for kind in kinds], axis=0)]
    suspects = np.union1d(
        left[_shares(corpus, "recording", left, held)], corpus.with_origin(left, "label", "mended")
    )
    if not len(left := np.setdiff1d(left, _with_audio_of(corpus, suspects, held))):
        raise InputError("data.test_share leaves nothing to train on, as every row has the test's audio.")
    if num_shared := len(rows) - len(held) - len(left):
        corpus.stats.filtered["data.test_share"] = num_shared
        alike = "audio" if unit == "row" else f"audio or {unit}"
        notice(
            f"data.train: data.test_share leaves out {counted(num_shared, 'row')} with the test's {alike}."
        )
    return left, Subset(corpus, held, unit)


def _pool(corpus: Corpus, rows: np.ndarray, size: int) -> np.ndarray:
    """The rows to hold `size` out of: those with true text, if that leaves half of them, or else labels.

    Corrected labels are neither. They are the hardest rows, and were corrected in order to be trained on.
    """
    pools = (corpus.with_origin(rows, origin) for origin in ("own", "label"))
    return next((pool for pool in pools if len(pool) >= 2 * size), rows)


def _groups(corpus: Corpus, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return corpus.index.column("speaker")[rows], corpus.index.column("recording")[rows]


def _shares(corpus: Corpus, kind: str, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `rows` have the same key of this kind as one of `others`."""
    keys = corpus.overlap_column(kind)
    return np.isin(keys[rows], keys[others]) & (keys[rows] != 0)


def _with_audio_of(corpus: Corpus, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Those of `rows` that have some of the audio of `others`. Unlike `_shares`, it opens their files."""
    if not len(rows):
        return rows
    audio = AudioIndex(Subset(corpus, others))
    return rows[[audio.find(row.cut) is not None for row in Subset(corpus, rows)]]


def _require_divisible(corpus: Corpus, rows: np.ndarray, setting: str) -> None:
    """`setting` would take the place of the rows held out."""
    if streamed := [source.name for source in corpus.index.sources if source.is_streamed]:
        raise InputError(f"The source {streamed[0]} is sequential, so none can be held out. Set {setting}.")
    sources = corpus.original.sources
    for timed in (indexed for indexed in sources if indexed.source.spec.pipeline == "timestamped"):
        others = (other.column("clip") for other in sources if other is not timed)
        if any(np.intersect1d(timed.column("clip"), clips).any() for clips in others):
            raise InputError(
                f"The source {timed.name} packs clips into windows that another source has too, so rows "
                f"held out of one would be trained on through the other. Set {setting}."
            )
    if len(rows) < 2:
        raise InputError(f"data.train has one row, so none can be held out. Add rows, or set {setting}.")
