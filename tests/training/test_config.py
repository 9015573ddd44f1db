"""The schema of the settings, and what is made from it."""

import math
import re
import runpy

import pytest

from nemo_like import InputError, SpeechModule
from nemo_like.data.config import DataSettings
from nemo_like.training.config import FIELDS, KEPT_KEYS, ModelSettings, on_resume
from tests.helpers import ROOT


def test_the_settings_page_is_what_the_schema_gives():
    script = runpy.run_path(str(ROOT / "scripts/make_settings_doc.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["render"](), "Run `make settings-doc`."
    assert not [key for key in FIELDS if f"`{key.removesuffix('.options')}" not in page]


def test_the_help_names_only_settings_that_exist(capsys, cli):
    with pytest.raises(SystemExit):
        cli("train", "--help")
    named = set(re.findall(r"\b(\w+\.[\w.]+)=", capsys.readouterr().out))
    assert "data.batch_duration" in named and named <= FIELDS.keys()


@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        (DataSettings, "join_share", 1.5, "data.join_share cannot be 1.5. Give a number from 0 to 1."),
        (DataSettings, "temperature", math.nan, "Give a number of 0.1 or more."),
        (DataSettings, "min_duration", math.inf, "Give a number of 0 or more."),
        (DataSettings, "prefetch_factor", None, "cannot be None"),
        (DataSettings, "batch_duration", True, "Give auto, or a number of 0.1 or more."),
        (DataSettings, "style", "plain", "Choose from: auto, as_written, model."),
        (ModelSettings, "blend", 0, "Give auto, or a number above 0 and up to 1."),
        (ModelSettings, "dropout", 1, "Give a number from 0 to below 1."),
        (ModelSettings, "vocab_size", 10.5, "Give a whole number of 1 or more."),
    ],
)
def test_a_value_outside_its_limits_is_refused_with_them(section, name, value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        section(**{name: value})


def test_what_a_resumed_run_does_with_a_setting():
    free = ["out", "data.num_workers", "trainer.max_time", "callbacks.a.b", "logger.options.own._target_"]
    fixed = ["seed", "model.lora.rank", "optim.options.betas", "module.gamma", "trainer.detect_anomaly"]
    assert {*map(on_resume, free)} == {"free"} and {*map(on_resume, fixed)} == {"fixed"}
    assert {"data.train", "model.pretrained", "checkpoint.keep_best"} < set(KEPT_KEYS)


def test_the_modules_keywords_take_the_schemas_defaults_and_checks(model):
    hparams = SpeechModule(model, lora={"alpha": 8}, spec_augment={"freq_masks": 0}).hparams
    assert (hparams.lora["rank"], hparams.spec_augment["time_masks"], hparams.weight_decay) == (16, 1, 0.01)
    assert SpeechModule(model).hparams.lora is None
    for keywords, message in (
        ({"token_dropout": 2}, "model.token_dropout cannot be 2"),
        ({"scheduler": "steep"}, "scheduler.name cannot be 'steep'"),
        ({"lora": {"r": 4}}, "A key of lora cannot be 'r'"),
    ):
        with pytest.raises(InputError, match=message):
            SpeechModule(model, **keywords)
    with pytest.raises(TypeError, match="Did you mean warmup_steps"):
        SpeechModule(model, warmup=3)
