"""The choice of the model that a run ends with."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like import SpeechModule
from nemo_like.training import blend, retention
from nemo_like.training.blend import ALPHAS, Candidate
from nemo_like.training.retention import Retention
from tests.helpers import assert_close
from tests.training.runs import last


def test_a_blend_lies_between_the_two_models_and_an_extended_run_blends_once(adapt, taught, tmp_path, capsys):
    for steps in (2, 3):
        report = adapt("model.blend=0.25", f"trainer.max_steps={steps}", "validation.metric=loss")
        start, trained, blend = (
            model.network.decoder.embedding
            for model in (nemo_like.load(taught), last(tmp_path / "run"), nemo_like.load(tmp_path / "run"))
        )
        assert report["best_step"] == steps
        assert_close(blend - start, 0.25 * (trained - start), 1e-3)
    assert "Synthetic general  before" in capsys.readouterr().out and report["general"]["is_synthetic"]


def test_an_adapter_is_blended_as_its_model_is(default_run, tmp_path):
    default_run("recipe=lora", "model.lora.rank=4", "model.blend=0.7", "trainer.max_steps=4")
    models = (
        nemo_like.load(tmp_path / "run"),
        nemo_like.load(tmp_path / "run/adapter"),
        last(tmp_path / "run"),
    )
    ours, adapted, whole = (m.network.decoder.layers[0].feed_forward.up.weight for m in models)
    assert_close(ours, adapted, 1e-5)
    assert (ours - whole).abs().max() > 100 * (ours - adapted).abs().max()


def test_a_run_takes_the_first_blend_that_loses_nothing_and_warns_if_there_is_none(
    default_run, taught, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(blend, "preferred_alpha", lambda *_: 1.0)
    monkeypatch.setattr(blend, "has_learnt", lambda *_: True)
    measure = retention.RetentionSuite.measure

    def losing(*points):
        losses = ({"joined": own} if own else {} for own in points)
        monkeypatch.setattr(
            retention.RetentionSuite,
            "measure",
            lambda *given: Retention(measure(*given).entries, next(losses)),
        )

    losing(9, 5, 0)
    report = default_run("trainer.max_steps=2")
    assert (report["blend"]["share"], report["worse_at"]) == (0.7, [])
    assert "Warning" not in capsys.readouterr().out
    start, trained, kept = (
        m.network.decoder.embedding
        for m in (nemo_like.load(taught), last(tmp_path / "run"), nemo_like.load(tmp_path / "run"))
    )
    assert_close(kept - start, 0.7 * (trained - start), 1e-3)
    losing(9, 5, 7, 8, 9)
    assert default_run("trainer.max_steps=2", out="other")["blend"]["share"] == 0.85
    assert "clearly worse than the starting one at your clips joined" in capsys.readouterr().out
    losing(9)
    assert default_run("recipe=plain", "trainer.max_steps=2", out="plain")["worse_at"] == ["joined"]


@pytest.mark.parametrize(
    ("losses", "start", "share"),
    [
        ([0.093, 0.096, 0.109, 0.136, 0.2], 0.89, 0.7),
        ([1.0, 1.02, 1.06, 1.11, 1.2], 1.48, 0.7),
        ([0.5, 0.4, 0.35, 0.34, 0.6], 2.0, 0.55),
        ([0.1, 0.2, 0.1, 0.1, 0.1], 2.0, 1.0),
        ([None] * 5, None, 1.0),
    ],
)
def test_alpha_is_the_smallest_that_costs_little_loss(losses, start, share):
    assert blend.preferred_alpha(dict(zip(ALPHAS, losses, strict=True)).get, start) == share


def test_a_later_step_with_a_lower_loss_wins_unless_its_rate_is_worse_beyond_chance():
    def chosen(wer, loss):
        best = {"step": 1, "wer": 33, "wer_interval": [23, 43], "loss": 1.0}
        return blend.preferred_step(
            [{"step": 0, "wer": 46}, best, {"step": 2, "wer": wer, "loss": loss}], best, "wer"
        )

    assert (chosen(34, 0.9), chosen(34, 1.1), chosen(40, 0.9)) == (2, 1, 1)


def test_a_blend_that_writes_digits_for_words_has_not_learnt_though_the_normaliser_hides_it():
    before, best = {"wer": 60, "written_wer": 20}, {"wer": 1, "written_wer": 1}
    assert blend.has_learnt({"wer": 1, "written_wer": 2}, before, best, "wer")
    assert not blend.has_learnt({"wer": 1, "written_wer": 5.6}, before, best, "wer")


@given(st.sampled_from(ALPHAS), st.sampled_from(ALPHAS))
def test_only_blends_that_learnt_are_offered(first, least):
    def validate(share):
        return Candidate(1, share, None)

    offered = [c.alpha for c in blend.learnt_blends(validate, ALPHAS, first, lambda c: c.alpha >= least)]
    assert offered == [share for share in ALPHAS if least <= share <= max(first, least)]


def test_a_step_other_than_the_best_is_reported_with_its_own_figures(adapt, monkeypatch):
    monkeypatch.setattr(blend, "has_learnt", lambda *_: True)
    monkeypatch.setattr(retention.RetentionSuite, "measure", lambda *_: Retention({}, {}))
    monkeypatch.setattr(blend.ModelSelector, "_steps", lambda _: [1])
    settings = [
        "model.blend=1",
        "trainer.max_steps=2",
        "trainer.val_check_interval=1",
        "validation.metric=loss",
    ]
    report = adapt(*settings)
    _, first, second = report["history"]
    assert second["loss"] < first["loss"]
    assert {key: report["validation"]["after"][key] for key in first} == first


def test_a_blend_that_was_asked_for_is_saved_though_no_validation_row_can_be_read(
    adapt, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        SpeechModule, "on_fit_end", lambda _: [path.unlink() for path in tmp_path.glob("new*.wav")]
    )
    report = adapt("model.blend=0.5", "trainer.max_steps=2", "validation.metric=loss")
    after = report["validation"]["after"]
    assert (report["blend"]["share"], after["wer"], after["num_failed"]) == (0.5, None, 12)
