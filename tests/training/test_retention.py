"""What a run measures beside the starting model."""

import pytest

from nemo_like.inference import transcribe
from nemo_like.training.retention import clear_rise


@pytest.mark.parametrize(
    ("after", "is_clear"),
    [([2] * 24, True), ([1] * 22 + [2, 3], False), ([0, 2] * 10 + [3] * 4, False), ([1] * 23 + [400], True)],
)
def test_a_loss_is_clear_if_it_is_more_than_chance(after, is_clear):
    counts = [{str(n): (errors, 20) for n, errors in enumerate(own)} for own in ([1] * 24, after)]
    assert (0 < clear_rise(*counts, 1.0) <= 5) == is_clear


def test_a_processor_validates_in_fp32(default_run, monkeypatch):
    precisions, prepare = set(), transcribe.prepare
    monkeypatch.setattr(transcribe, "prepare", lambda *given: precisions.add(given[1]) or prepare(*given))
    default_run("trainer.precision=bf16-mixed", "trainer.max_steps=1")
    assert precisions == {"fp32"}
