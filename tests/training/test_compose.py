"""From a command to its settings, and to the objects that they name."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.training.compose import Command, conf_folder, read_config_file
from tests.helpers import ROOT
from tests.training.runs import compose_settings

REQUIRED = ["model.pretrained=m", "data.train=t", "out=o"]


@pytest.mark.parametrize("path", sorted(conf_folder().glob("*/*.yaml")), ids=lambda path: path.stem)
def test_every_config_composes(path):
    composed = compose_settings(REQUIRED, f"{path.parent.name}={path.stem}")
    assert composed.trainer["accelerator"] == (path.stem if path.stem in ("cpu", "gpu") else "auto")


@settings(max_examples=20)
@given(st.text(" ,'\"\\=:()[]{}é日本*#-.a1", max_size=10).map(lambda text: f"x{text}"))
def test_any_path_needs_no_quoting(path):
    data = compose_settings(REQUIRED, f"data.train={path}", {"data": {"val": [{"path": path}]}}).data
    assert (data.train, data.val) == (path, [{"path": path}])


def test_a_group_of_your_own_may_extend_ours_or_stand_alone(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/loud.yaml").write_text("defaults: [default, _self_]\ngain_db: 6")
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim/radam.yaml").write_text("_target_: torch.optim.RAdam\nbetas: [0.8, 0.9]")
    composed = Command(REQUIRED, "data=loud", "optim=radam", config_dir=tmp_path).settings()
    assert composed.data.gain_db == 6 and composed.data.join_share == 0.33
    assert composed.optim.options == {"betas": [0.8, 0.9]} and composed.optim.weight_decay == 0.01


def test_a_trainer_default_can_be_removed_and_a_count_written_as_a_float():
    trainer = compose_settings(REQUIRED, "~trainer.gradient_clip_val", "trainer.max_steps=1e3").trainer
    assert "gradient_clip_val" not in trainer and repr(trainer["max_steps"]) == "1000"


def test_strings_mappings_and_files_mean_the_same(tmp_path):
    (tmp_path / "c.yaml").write_bytes(
        b"\xef\xbb\xbfoptim:\r\n  lr: 1e-5\r\ntrainer: {max_time: '00:01:00:00'}\r\n"
    )
    expected = compose_settings(REQUIRED, "optim.lr=1e-5", "trainer.max_time=00:01:00:00")
    assert expected.optim.lr == 1e-5 and expected.trainer["max_time"] == "00:01:00:00"
    assert compose_settings(REQUIRED, "optim.lr=1e-5", "+trainer.max_time=00:01:00:00") == expected
    assert compose_settings(REQUIRED, read_config_file(tmp_path / "c.yaml")) == expected
    assert compose_settings(REQUIRED, {"out": Path("2024")}, "seed=3", {"seed": 4}).out == "2024"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.trian=x", "data.trian is not a setting. Did you mean data.train"),
        ("optim.warmup_step=1", "Did you mean optim.warmup_steps"),
        ("optim.learning_rate=1", "Did you mean optim.lr"),
        ("data.batch_size=8", "Did you mean data.batch_duration"),
        ("max_epochs=8", "Did you mean trainer.max_epochs"),
        ("scheduler.gamma=0.5", "unless scheduler._target_"),
        ("trainer.min_epochs=2", "does not apply to a run"),
        ("trainer.num_sanity_val_steps=0", "does not apply to a run"),
        ("trainer.max_epoch=1", "Did you mean trainer.max_epochs"),
        ("train.jsonl", "Write KEY=VALUE"),
        ("trainer=tpu", "Choose from: auto, cpu, ddp, fsdp, gpu"),
        ("optim.lr=fast", "optim.lr is not valid"),
        ("optim.lr=1,2", "not valid"),
        ("data.gain_db=99", "data.gain_db cannot be 99.0. Give a number from 0 to 40"),
        ("trainer.max_epochs=0", "1 or more"),
        ("trainer.limit_val_batches=0", "cannot be 0"),
        ("data.train=[a b(.jsonl]", "cannot be parsed"),
        ("out=${nowhere}", "not valid"),
        ("out=null", "out must be set"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        compose_settings(REQUIRED, override)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optim.momentum=1", "optim.momentum is not a setting, or an argument of AdamW"),
        ("optim._target_=os.system", "is no subclass of Optimizer"),
        ("module._target_=nowhere.Module", "did not load"),
        ("module={_target_:nemo_like.SpeechModule,gama:2}", "module cannot be made.*no keyword gama"),
        ("callbacks.a._target_=lightning.pytorch.callbacks.ModelCheckpoint", "writes its own checkpoints"),
        ("callbacks.a.patience=2", "callbacks.a has no _target_"),
        ("logger.colour=red", "logger.colour is not a setting"),
    ],
)
def test_a_wrong_target_is_named_before_anything_is_written(setting, message, train, tmp_path):
    with pytest.raises(InputError, match=message):
        train(setting)
    assert not (tmp_path / "run").exists()


def test_a_recipe_that_hydra_would_pass_over_is_refused(tmp_path, cli):
    (tmp_path / "recipe").mkdir()
    shutil.copy(ROOT / "examples/conf/recipe/gentle.yaml", tmp_path / "recipe/plain.yaml")
    code, _, messages = cli("train", "--config-dir", tmp_path, "--cfg", "job")
    assert code == 2 and "Rename it" in messages
