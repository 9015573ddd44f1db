"""The paired test, and the lists of what changed."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.text.comparison import clear_rise, compare, conclusion
from nemo_like.text.metrics import Utterance, row_interval, score


def utterances(errors, lengths=None, speakers=None):
    """Each has that many of its words wrong."""
    lengths, speakers = lengths or [10] * len(errors), speakers or [None] * len(errors)
    return [
        Utterance(str(n), " ".join("a" * length), " ".join("x" * wrong + "a" * (length - wrong)), speaker=who)
        for n, (wrong, length, who) in enumerate(zip(errors, lengths, speakers, strict=True))
    ]


def compared(before, after, **rows):
    return compare(utterances(before, **rows), utterances(after, **rows), "none")


def scipy_interval(errors, lengths):
    return scipy.stats.bootstrap(
        (errors, lengths),
        lambda errors, lengths, axis: 100 * errors.sum(axis) / lengths.sum(axis),
        paired=True,
        method="percentile",
        random_state=1,
    ).confidence_interval


@pytest.mark.parametrize("has_speakers", [False, True])
def test_the_intervals_are_those_of_scipys_bootstrap(has_speakers):
    """Each of 40 speakers has a rate and a gain of their own, so resampling rows would be far too sure."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(10, 40, size=(40, 12))
    before = generator.binomial(lengths, generator.uniform(0.05, 0.6, size=(40, 1)))
    after = generator.binomial(before, generator.uniform(0.2, 1, size=(40, 1)))
    rows = {
        "lengths": lengths.ravel().tolist(),
        "speakers": [f"s{n // 12}" * has_speakers for n in range(480)],
    }
    found = compared(before.ravel(), after.ravel(), **rows)
    scores = score(utterances(after.ravel(), **rows), "none")

    by_speaker, by_row = (lambda counts: counts.sum(axis=1)), np.ravel
    units = by_speaker if has_speakers else by_row
    for ours, errors, grouped in (
        (found["difference_interval"], after - before, units),
        (scores["wer_interval"], after, units),
        (row_interval(scores, "wer"), after, by_row),
    ):
        low, high = scipy_interval(grouped(errors), grouped(lengths))
        assert ours == pytest.approx([low, high], abs=0.07 * (high - low))
    assert found["difference"] == pytest.approx(100 * (after - before).sum() / lengths.sum(), abs=1e-4)
    assert found["verdict"] == "better" and found["num_speakers"] == 40 * has_speakers


ROWS = st.lists(
    st.tuples(st.integers(0, 10), st.integers(0, 10), st.sampled_from([None, *"abcdefghijkl"])),
    min_size=1,
    max_size=30,
)


@settings(max_examples=40)
@given(ROWS)
def test_a_model_equals_itself_and_swapping_or_reordering_changes_only_the_sign(rows):
    before, after, speakers = map(list, zip(*rows, strict=True))
    same = compared(before, before, speakers=speakers)
    assert (same["verdict"], same["difference"], same["difference_interval"]) == ("same", 0, [0, 0])
    assert same["mended"] == same["broken"] == {"num_rows": 0, "num_words": 0, "words": [], "rows": []}

    found = compared(before, after, speakers=speakers)
    low, high = found["difference_interval"]
    assert low <= found["difference"] <= high and (low < high or before == after)
    assert found["mended"]["num_words"] - found["broken"]["num_words"] == sum(before) - sum(after)
    swapped = compared(after[::-1], before[::-1], speakers=speakers[::-1])
    assert swapped["difference"] == -found["difference"]
    assert swapped["difference_interval"] == [-high, -low] or not found["difference"]


@pytest.mark.parametrize(
    ("before", "after", "speakers", "verdict"),
    [
        ([1], [0], None, "unclear"),
        ([1, 1, 1], [0, 0, 0], None, "unclear"),
        ([1] * 4 + [0] * 300, [0] * 304, None, "unclear"),
        ([9] + [0] * 30, [0] * 31, None, "unclear"),
        # By chance, three rows all go one way once in four times.
        ([8, 9, 7], [0, 1, 0], None, "unclear"),
        ([8, 9, 7, 8, 9, 7], [0, 1, 0, 0, 1, 0], None, "better"),
        ([0] * 12, [1] * 12, None, "worse"),
        # Two speakers who gain alike are no proof, if their rows go both ways.
        ([5] * 20, [0, 9] * 10, ["a"] * 10 + ["b"] * 10, "unclear"),
        # Nor are many rows, if only one of the speakers gains.
        ([5] * 40, [0] * 20 + [6] * 20, ["a"] * 20 + ["b"] * 20, "unclear"),
        ([5] * 40, [0] * 20 + [6] * 20, None, "better"),
        ([5] * 40, [0] * 20 + [5] * 20, ["a"] * 20 + [None] * 20, "unclear"),
        ([5] * 20, [1, 2] * 10, ["a"] * 20, "better"),
    ],
)
def test_the_verdict_says_when_the_data_is_too_little(before, after, speakers, verdict):
    found = compared(before, after, speakers=speakers)
    assert found["verdict"] == verdict
    assert conclusion(found).startswith("Too little data to tell") == (verdict == "unclear")
    assert ("other voices" in conclusion(found)) == bool(speakers)


def test_rows_that_all_changed_alike_still_leave_some_doubt():
    assert compared([10] * 16, [0] * 16)["difference_interval"] == pytest.approx([-100, -97.66], abs=0.01)
    low, high = compared([0, 1] * 12, [1, 0] * 12, speakers=[f"s{n // 2}" for n in range(24)])[
        "difference_interval"
    ]
    assert low == -high < 0


def test_one_long_recording_can_tell_and_one_clip_cannot():
    assert compared([120], [20], lengths=[1_000])["verdict"] == "better"
    assert compared([25], [0], lengths=[25])["verdict"] == "unclear"
    assert "too little data" in conclusion(compared([1, 2], [1, 2]))
    assert "too little data" not in conclusion(compared([1] * 30, [1] * 30))


def test_only_rows_that_both_have_are_compared():
    before, after = utterances([9, 2, 2]), utterances([0, 2, 1, 9])
    found = compare(before[1:], after[::-1], "none")
    assert (found["num_utterances"], found["before"], found["after"]) == (2, 20, 15)
    assert "no row" in conclusion(compare(before[:1], after[1:], "none"))


def test_what_was_mended_and_broken():
    rows = [
        ("Take the apixaban.", "take the epics of them", "Take the apixaban"),
        ("go home now", "go home now", "go foam now"),
        ("今日は晴れ", "京都は晴れ", "今日は晴れ"),
    ]
    before, after = ([Utterance(row[0], row[0], row[side]) for row in rows] for side in (1, 2))
    found = compare(before, after, "auto")
    mended, broken = found["mended"], found["broken"]
    assert (mended["num_rows"], mended["num_words"], broken["num_rows"], broken["num_words"]) == (2, 3, 1, 1)
    assert [word["word"] for word in mended["words"] + broken["words"]] == ["apixaban", "今日", "home"]
    assert mended["rows"][0]["diff_before"] == "take the [-apixaban-]{+epics of them+}"
    assert found["confusions"]["after"] == [{"reference": "home", "prediction": "foam", "count": 1}]
    assert compare(before[:1], after[:1], "auto", "raw_wer")["after"] == pytest.approx(100 / 3, abs=1e-3)


@pytest.mark.parametrize(
    ("after", "is_clear"),
    [([2] * 24, True), ([1] * 22 + [2, 3], False), ([0, 2] * 10 + [3] * 4, False), ([1] * 23 + [400], True)],
)
def test_a_loss_is_clear_if_it_is_more_than_chance(after, is_clear):
    counts = [{str(n): (errors, 20) for n, errors in enumerate(own)} for own in ([1] * 24, after)]
    assert (0 < clear_rise(*counts, 1.0) <= 5) == is_clear
