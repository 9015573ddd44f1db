"""A run with a loss, callbacks, loggers and a recipe of the user's own."""

import json

import lightning
import pytest
import torch.nn.functional as F
import yaml

import nemo_like
from nemo_like import InputError, SpeechModule
from tests.helpers import ROOT, assert_close, read_metrics, same_weights
from tests.training.fitting import NO_AUGMENTATION, Watching, batches, make_trainer
from tests.training.runs import last


class CrossEntropy(SpeechModule):
    def training_step(self, batch, batch_idx):
        is_target, (_, targets) = self.target_mask(batch), batch.get_decoder_inputs_outputs()
        smoothing = self.hparams.label_smoothing
        loss = F.cross_entropy(self(batch)[is_target], targets[is_target], label_smoothing=smoothing)
        return {"loss": loss, "own": loss.detach()}


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_an_own_loss_trains_as_ours_does_and_callbacks_see_true_means(tiny, manifest, smoothing):
    settings = {"window": "fit", "spec_augment": NO_AUGMENTATION, "label_smoothing": smoothing}
    plain = CrossEntropy(nemo_like.load(tiny), **settings)
    [whole] = batches(plain.model, manifest, range(5))
    is_target, (_, targets) = plain.target_mask(whole), whole.get_decoder_inputs_outputs()
    expected = F.cross_entropy(plain.train()(whole)[is_target], targets[is_target], label_smoothing=smoothing)
    expected.backward()
    seen = []
    for kind in (SpeechModule, CrossEntropy):
        module = kind(nemo_like.load(tiny), **settings)
        seen.append(Watching())
        trainer = make_trainer(max_steps=1, accumulate_grad_batches=3, callbacks=seen[-1:])
        trainer.fit(module, batches(module.model, manifest, [0], [], [1, 2, 3, 4]))
        assert_close(seen[-1].gradient, plain.network.decoder.embedding.grad, 1e-3)
        assert float(trainer.callback_metrics["train_loss"]) == pytest.approx(expected.item(), rel=1e-4)
        assert not same_weights(module.model, plain.model)
    # Lightning divides what it shows by the accumulation.
    assert 3 * float(seen[0].outputs[2]["loss"]) == pytest.approx(float(seen[1].outputs[2]["own"]), rel=1e-4)


def test_the_example_loss_trains_with_replay_and_its_code_is_named_only_by_a_command(
    taught, manifest, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    settings = {"model.pretrained": taught, "data.train": manifest, "trainer.max_steps": 2}
    own = ["module._target_=examples.own_loss.FocalModule", "module.gamma=2"]
    for out, more in (("run", own), ("alone", [*own, "data.replay=none"])):
        nemo_like.train(settings, more, "data.style=as_written", out=tmp_path / out)
    models = [last(tmp_path / "run"), last(tmp_path / "alone"), nemo_like.load(taught)]
    assert not same_weights(*models[:2]) and not same_weights(*models[1:])
    with pytest.raises(InputError, match=r"module\._target_ was"):
        nemo_like.train("trainer.max_steps=3", out=tmp_path / "run")


class Stopping(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 3


class StoppingBetweenEpochs(lightning.Callback):
    def on_train_epoch_end(self, trainer, _):
        trainer.should_stop = True


def test_a_run_that_is_stopped_between_epochs_still_validates_its_last_step(train, tmp_path):
    report = train(f"callbacks.stop._target_={__name__}.StoppingBetweenEpochs", "trainer.max_steps=30")
    assert (
        report["stopped_by"] == "callback"
        and report["steps"] == int(read_metrics(tmp_path / "run")[-1]["step"]) < 30
    )


def test_callbacks_and_several_loggers(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    report = train(
        f"callbacks.stop._target_={__name__}.Stopping",
        "logger=tensorboard",
        "logger.own._target_=lightning.pytorch.loggers.CSVLogger",
    )
    assert (report["steps"], report["stopped_by"]) == (3, "callback")
    logged = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("train_loss")
    rows = [row for row in read_metrics(tmp_path / "run") if row["train_loss"]]
    assert [one.value for one in logged] == pytest.approx([float(row["train_loss"]) for row in rows])
    assert "val_wer" in (tmp_path / "run/lightning_logs/version_0/metrics.csv").read_text()


def test_the_example_recipe(tiny, manifest, tmp_path, cli):
    command = [
        "train",
        "--config-dir",
        ROOT / "examples/conf",
        "recipe=[gentle,plain]",
        f"out={tmp_path}/run",
    ]
    command += [f"model.pretrained={tiny}", f"data.train={manifest}", "trainer.max_steps=2"]
    code, printed, _ = cli(*command, "--cfg", "job")
    assert code == 0 and yaml.safe_load(printed)["scheduler"]["name"] == "cosine"
    assert not (tmp_path / "run").exists() and cli(*command)[0] == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["model.label_smoothing"] == 0.1
    assert not same_weights(last(tmp_path / "run"), nemo_like.load(tiny))
    assert cli("train", "--config", tmp_path / "run/config.yaml", "--cfg", "job")[0] == 0


def test_a_quick_trial_saves_nothing_and_the_profiler_reports(train, tmp_path, caplog, capsys):
    assert train("trainer.fast_dev_run=true", "trainer.profiler=simple")["steps"] == 1
    assert not (tmp_path / "run").exists()
    assert "Profiler Report" in caplog.text + capsys.readouterr().err
