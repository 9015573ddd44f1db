"""Losses, gradients and weights that are not finite."""

import lightning
import pytest
import torch
from lightning.pytorch.plugins.precision import MixedPrecision

import nemo_like
from nemo_like import InputError, SpeechModule
from nemo_like.training.checkpoint import is_finite
from tests.helpers import (
    SMALL_CANARY,
    plain_data,
    read_metrics,
    same_weights,
)


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_bad_step_is_skipped_and_its_rows_are_named(train, at_step, tmp_path, caplog, what):
    seen = {}

    def spoil(module, batch):
        seen.update(
            rows=[cut.id for cut in batch.cuts], before={k: v.clone() for k, v in module.state_dict().items()}
        )
        if what == "loss":
            batch.audio[0, 0] = torch.nan
        else:
            seen["hook"] = module.network.decoder.embedding.register_hook(lambda gradient: gradient / 0)
        at_step(4, compare)

    def compare(module, _):
        torch.testing.assert_close(module.state_dict(), seen.pop("before"), atol=0, rtol=0)
        _ = what == "gradient" and seen["hook"].remove()

    at_step(3, spoil)
    train(model=SMALL_CANARY)
    assert "before" not in seen and is_finite(torch.load(tmp_path / "run/checkpoints/last.ckpt"))
    assert f"skipped step 3, whose {what} is not finite. Its rows: {', '.join(seen['rows'])}." in caplog.text
    assert [row["step"] for row in read_metrics(tmp_path / "run") if row["lr"] and not row["train_loss"]] == [
        "3"
    ]


def test_weights_that_are_not_finite_are_never_saved(train, at_step, tmp_path):
    at_step(4, lambda module, _: module.network.decoder.positions.data[-1].fill_(torch.nan))
    with pytest.raises(InputError, match="weights are not finite at step 4"):
        train("checkpoint.every_n_steps=1")
    assert is_finite(torch.load(tmp_path / "run/checkpoints/last.ckpt"))


def test_the_overflows_of_loss_scaling_are_not_bad_steps(model, tiny, manifest, caplog):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**34)
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[MixedPrecision("16-mixed", "cpu", scaler)],
        max_steps=24,
        limit_val_batches=0,
        barebones=True,
    )
    trainer.fit(SpeechModule(model, lr=1e-3), plain_data(model, manifest, batch_duration=2))
    assert scaler.get_scale() < 2.0**24 and "skipped step" not in caplog.text
    assert is_finite(model.network.state_dict()) and not same_weights(model, nemo_like.load(tiny))
