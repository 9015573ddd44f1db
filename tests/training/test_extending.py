"""A run with parts of the user's own, and a module in a Trainer of theirs."""

import json
import math
import shutil
from functools import partial

import lightning
import pytest
import torch.nn.functional as F
import yaml
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler, PerturbVolume, SimpleCutSampler
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import nemo_like
from nemo_like import InputError, PromptedAudioToTextLhotseDataset, SpeechModule
from nemo_like.data.sources import read_rows
from nemo_like.training.optim import lr_factor
from tests.helpers import ROOT, assert_close, held_out_manifest, plain_data, read_metrics, same_weights
from tests.training.runs import assert_same_run, crash, last
from tests.training.test_module import NO_AUGMENTATION, batches, make_trainer


class CrossEntropy(SpeechModule):
    def training_step(self, batch, batch_idx):
        is_target, (_, targets) = self.target_mask(batch), batch.get_decoder_inputs_outputs()
        smoothing = self.hparams.label_smoothing
        loss = F.cross_entropy(self(batch)[is_target], targets[is_target], label_smoothing=smoothing)
        return {"loss": loss, "own": loss.detach()}


class Watching(lightning.Callback):
    def __init__(self):
        self.outputs, self.rates = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradient = module.network.decoder.embedding.grad.clone()
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.outputs.append(outputs)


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


@pytest.mark.filterwarnings("ignore:You are using Dynamic")
@pytest.mark.parametrize(
    "kind", [DynamicCutSampler, SimpleCutSampler, partial(DynamicBucketingSampler, num_buckets=2)]
)
def test_a_sampler_with_no_length_gets_a_whole_schedule_and_its_cuts_their_transforms(model, manifest, kind):
    cuts = CutSet([row.cut for row in read_rows(manifest, with_text=True)])
    louder = PerturbVolume(p=1.0, scale_low=2.0, scale_high=2.0)
    plain, dataset = (
        PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt, cut_transforms=transforms)
        for transforms in ([], [louder])
    )
    assert_close(dataset[cuts].audio, 2 * plain[cuts].audio)
    loader = DataLoader(dataset, sampler=kind(cuts, max_cuts=1), batch_size=None)
    make_trainer(max_epochs=2, callbacks=[seen := Watching()]).fit(SpeechModule(model, lr=1e-4), loader)
    assert seen.rates == pytest.approx([1e-4 * lr_factor(step, 4, 40) for step in range(40)])


def test_any_other_loader_with_no_length_is_measured_by_its_first_epoch(model, manifest):
    [batch] = batches(model, manifest, [0])

    class Loader:
        def __iter__(self):
            return iter([batch] * 12)

    make_trainer(max_epochs=2, callbacks=[seen := Watching()]).fit(SpeechModule(model, lr=1e-4), Loader())
    assert seen.rates[11] == pytest.approx(1e-4) and seen.rates[-1] == pytest.approx(1e-4 / 14)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_module_tests_predicts_and_loads_from_its_checkpoint(model, manifest, tmp_path, lora):
    test, logger = held_out_manifest(tmp_path, 4), CSVLogger(tmp_path)
    data, trainer = plain_data(model, manifest, test=test), make_trainer(max_steps=2, logger=logger)
    trainer.fit(module := SpeechModule(model, lr=3e-3, window="fit", lora=lora), data)
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert yaml.safe_load((tmp_path / "lightning_logs/version_0/hparams.yaml").read_text())["lr"] == 3e-3
    loaded = SpeechModule.load_from_checkpoint(tmp_path / "own.ckpt")
    assert loaded.lr == 3e-3 and same_weights(loaded.model, model)
    [scores] = trainer.test(module, data, verbose=False)
    assert scores["test_wer"] == pytest.approx(nemo_like.evaluate(model, test, precision="fp32")["wer"])
    texts = [one["pred_text"] for batch in make_trainer().predict(loaded, data) for one in batch]
    assert texts == [row["pred_text"] for row in nemo_like.transcribe(model, test, precision="fp32")]


def test_the_schedules():
    factors = {
        name: lr_factor(40, 10, 100, name) for name in ("linear", "cosine", "constant", "inverse_sqrt")
    }
    assert factors == pytest.approx(
        {"linear": 2 / 3, "cosine": 0.75, "constant": 1.0, "inverse_sqrt": 1 / math.sqrt(41 / 11)}
    )


SCHEDULERS = "scheduler._target_=torch.optim.lr_scheduler."


@pytest.mark.parametrize(
    "settings",
    [
        ["optim=sgd", "scheduler=cosine", "model.dropout=0.1", "model.label_smoothing=0.1"],
        ["optim.betas=[0.8,0.9]", SCHEDULERS + "OneCycleLR", "scheduler.max_lr=1e-3"],
        ["optim=adafactor", SCHEDULERS + "ReduceLROnPlateau", "scheduler.patience=0"],
    ],
)
def test_other_optimisers_and_schedules_resume_exactly(settings, train, at_step, tmp_path):
    settings = [*settings, "trainer.val_check_interval=2"]
    train(settings, out="unbroken")
    at_step(6, crash)
    with pytest.raises(ZeroDivisionError):
        train(settings)
    train()  # Its folder has the settings.
    assert_same_run(tmp_path)
    assert len({row["lr"] for row in read_metrics(tmp_path / "run") if row["lr"]}) > 1
    train(out="usual")
    assert not same_weights(last(tmp_path / "run"), last(tmp_path / "usual"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optim.momentum=1", "optim.momentum is not a setting, or an argument of AdamW"),
        ("optim._target_=os.system", "is no subclass of Optimizer"),
        ("module._target_=nowhere.Module", "did not load"),
        ("callbacks.a._target_=lightning.pytorch.callbacks.ModelCheckpoint", "writes its own checkpoints"),
        ("callbacks.a.patience=2", "callbacks.a has no _target_"),
        ("logger.colour=red", "logger.colour is not a setting"),
    ],
)
def test_a_wrong_target_is_named_before_anything_is_written(setting, message, train, tmp_path):
    with pytest.raises(InputError, match=message):
        train(setting)
    assert not (tmp_path / "run").exists()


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


def test_what_a_run_began_with_is_neither_forgotten_nor_changed_in_silence(train, tmp_path):
    began = [SCHEDULERS + "OneCycleLR", "scheduler.max_lr=1e-3", "checkpoint.keep_best=9"]
    report = train(began)
    assert json.loads((tmp_path / "run/run.json").read_text())["kept"]["checkpoint.keep_best"] == 9
    with pytest.raises(InputError, match="cannot be extended"):
        train("trainer.max_steps=9")
    assert train() == report
    train("scheduler=cosine", out="cosine")
    with pytest.raises(InputError, match=r'scheduler\.name was "cosine"'):
        train("scheduler=linear", out="cosine")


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


def test_a_recipe_that_hydra_would_pass_over_is_refused(tmp_path, cli):
    (tmp_path / "recipe").mkdir()
    shutil.copy(ROOT / "examples/conf/recipe/gentle.yaml", tmp_path / "recipe/plain.yaml")
    code, _, messages = cli("train", "--config-dir", tmp_path, "--cfg", "job")
    assert code == 2 and "Rename it" in messages


def test_a_quick_trial_saves_nothing_and_the_profiler_reports(train, tmp_path, caplog, capsys):
    assert train("trainer.fast_dev_run=true", "trainer.profiler=simple")["steps"] == 1
    assert not (tmp_path / "run").exists()
    assert "Profiler Report" in caplog.text + capsys.readouterr().err
