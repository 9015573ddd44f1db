"""The rate and its schedule, under a Trainer of one's own and in a run."""

import json
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler, PerturbVolume, SimpleCutSampler
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import nemo_like
from nemo_like import InputError, PromptedAudioToTextLhotseDataset, SpeechModule
from nemo_like.data.sources import read_rows
from nemo_like.training.optim import default_lr, lr_factor
from tests.helpers import (
    assert_close,
    read_metrics,
)
from tests.training.fitting import NO_AUGMENTATION, Watching, batches, make_trainer
from tests.training.runs import assert_same_run, crash


def test_the_rate_follows_the_size_and_the_schedule_the_length():
    sizes = (1e6, 37e6, 240e6, 1540e6)
    rates = [default_lr(SimpleNamespace(origin="pretrained", num_parameters=size)) for size in sizes]
    assert rates[0] == rates[1] > rates[2] > rates[3] and 4e-6 < rates[3] < 1e-5
    large = SimpleNamespace(origin="pretrained", num_parameters=sizes[-1])
    assert [default_lr(large, has_lora=True, scale=scale) for scale in (1, 4)] == [5e-4, 2e-3]
    factors = [lr_factor(step, 10, 100) for step in range(101)]
    assert factors[0] == 0.1 and factors[9] == factors[10] == 1 and factors[99] > 0 == factors[100]
    assert lr_factor(0, 1, 1) == 1


def test_the_schedules():
    factors = {
        name: lr_factor(40, 10, 100, name) for name in ("linear", "cosine", "constant", "inverse_sqrt")
    }
    assert factors == pytest.approx(
        {"linear": 2 / 3, "cosine": 0.75, "constant": 1.0, "inverse_sqrt": 1 / math.sqrt(41 / 11)}
    )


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


SCHEDULERS = "scheduler._target_=torch.optim.lr_scheduler."


@pytest.mark.parametrize(
    ("settings", "in_group", "in_scheduler"),
    [
        (["optim=sgd", "scheduler=cosine", "model.dropout=0.1"], {"momentum": 0.9}, "lr_lambdas"),
        (["optim=adamw8bit"], {"betas": [0.9, 0.98], "eps": 1e-6}, "lr_lambdas"),
        (
            ["optim.eps=0.001", SCHEDULERS + "OneCycleLR", "scheduler.max_lr=1e-3"],
            {"eps": 0.001},
            "total_steps",
        ),
        (
            ["optim=adafactor", SCHEDULERS + "ReduceLROnPlateau", "scheduler.patience=0"],
            {"d": 1.0},
            "patience",
        ),
    ],
)
def test_other_optimisers_and_schedules_resume_exactly(
    settings, in_group, in_scheduler, train, at_step, tmp_path
):
    settings = [*settings, "trainer.max_steps=6", "trainer.val_check_interval=2"]
    train(settings, out="unbroken")
    at_step(4, crash)
    with pytest.raises(ZeroDivisionError):
        train(settings)
    train("trainer.max_steps=6")  # Its folder has the other settings.
    assert_same_run(tmp_path)
    assert len({row["lr"] for row in read_metrics(tmp_path / "run") if row["lr"]}) > 1
    stored = torch.load(tmp_path / "run/checkpoints/last.ckpt")
    group = stored["optimizer_states"][0]["param_groups"][0]
    assert {name: group[name] for name in in_group} == in_group and in_scheduler in stored["lr_schedulers"][0]


def test_an_optimisers_memory_is_measured(model):
    def memory_of(optimizer):
        optimization = SpeechModule(model, optimizer=optimizer).optimization
        return optimization.memory(torch.device("cpu"))

    assert memory_of(partial(torch.optim.AdamW, fused=True)) == pytest.approx((8, 0), abs=0.1)
    assert memory_of(torch.optim.Adafactor) == pytest.approx((0, 0), abs=0.1)
    assert memory_of(partial(torch.optim.SGD, momentum=0.9)) == (4, 4)
    assert memory_of(pytest.importorskip("bitsandbytes").optim.AdamW8bit) == pytest.approx((2, 0), abs=0.1)


def test_the_8_bit_optimiser_is_refused_where_it_cannot_run(train, monkeypatch):
    with pytest.raises(InputError, match="does not work under trainer=fsdp"):
        train("optim=adamw8bit", "trainer.strategy=fsdp")
    monkeypatch.setattr("nemo_like.training.optim.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'nemo_like\[bitsandbytes\]'"):
        train("optim=adamw8bit")


def test_adamw_is_fused_under_fp16_and_clips_the_gradient_without_its_loss_scale(tiny, manifest):
    norms, watchers = [], [Watching(), Watching()]
    for scale, watcher in zip((1.0, 256.0), watchers, strict=True):
        model = nemo_like.load(tiny)
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
        trainer = make_trainer(max_steps=1, plugins=[plugin], gradient_clip_val=0.01, callbacks=[watcher])
        module = SpeechModule(model, window="fit", spec_augment=NO_AUGMENTATION)
        trainer.fit(module, batches(model, manifest, [0]))
        [optimizer] = trainer.optimizers
        moments = torch.nn.utils.get_total_norm([state["exp_avg"] for state in optimizer.state.values()])
        assert optimizer.defaults["fused"] and float(moments) == pytest.approx(0.1 * 0.01, rel=0.01)
        norms.append(module.last_step.grad_norm)
    assert norms[1] == pytest.approx(norms[0], rel=0.02)
    assert float(watchers[1].gradient.norm() / watchers[0].gradient.norm()) == pytest.approx(1, rel=0.02)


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


def test_a_rate_that_is_set_on_the_module_is_the_one_used(model, manifest):
    """Lightning's `Tuner.lr_find` sets it so."""
    module, watching = SpeechModule(model, warmup_steps=0, window="fit"), Watching()
    module.lr = 0.0123
    make_trainer(max_steps=1, callbacks=[watching]).fit(module, batches(model, manifest, [0]))
    assert watching.rates == [0.0123]
