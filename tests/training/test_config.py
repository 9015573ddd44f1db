from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.training.compose import conf_folder, read_config_file
from tests.training.runs import compose_settings

REQUIRED = ["model.pretrained=m", "data.train=t", "out=o"]


@pytest.mark.parametrize("path", sorted(conf_folder().glob("*/*.yaml")), ids=lambda path: path.stem)
def test_every_config_composes(path):
    composed = compose_settings(REQUIRED, f"{path.parent.name}={path.stem}")
    assert composed.trainer["accelerator"] == (path.stem if path.stem in ("cpu", "gpu") else "auto")


@settings(max_examples=25)
@given(st.text(" ,'\"\\=:()[]{}é日本*#-.a1", max_size=10).map(lambda text: f"x{text}"))
def test_any_path_needs_no_quoting(path):
    assert compose_settings(REQUIRED, f"data.train={path}").data.train == path
    assert compose_settings(REQUIRED, {"data": {"val": [{"path": path}]}}).data.val == [{"path": path}]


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
