"""What a run measures beside the starting model."""

import pytest

from nemo_like.inference import transcribe
from nemo_like.training import objective, retention


def test_a_processor_validates_in_fp32(default_run, monkeypatch):
    precisions, prepare = set(), transcribe.prepare
    monkeypatch.setattr(transcribe, "prepare", lambda *given: precisions.add(given[1]) or prepare(*given))
    default_run("trainer.precision=bf16-mixed", "trainer.max_steps=1")
    assert precisions == {"fp32"}


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "auto")])
def test_a_processor_validates_a_large_model_at_speed(model, monkeypatch, has_bf16, expected):
    monkeypatch.setattr(objective, "_LARGE_MODEL", model.num_parameters)
    monkeypatch.setattr(objective, "has_fast_bf16", lambda _: has_bf16)
    assert objective.choosing_precision(model) == expected


def test_adapters_are_chosen_in_bf16_and_the_progress_says_what_is_tested(default_run, monkeypatch):
    monkeypatch.setattr(objective, "_LARGE_MODEL", 0)
    monkeypatch.setattr(objective, "has_fast_bf16", lambda _: True)
    calls = []

    def record(model, clips, options, *, stage, statistics):
        calls.append((stage, options.precision))
        return transcribe.transcribe_clips(model, clips, options, statistics=statistics)

    monkeypatch.setattr(retention, "transcribe_clips", record)
    assert default_run("recipe=lora", "model.lora.rank=2", "trainer.max_steps=1")["has_adapter"]
    for label in ("the starting model", "a trained model"):
        for speech in ("synthetic general speech", "your clips joined"):
            assert (f"Testing {label} on {speech}", "bf16") in calls
