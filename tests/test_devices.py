import threading
from unittest import mock

import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator

import nemo_like
from nemo_like import devices
from nemo_like.training.trainer import TrainerBuilder
from tests.helpers import RATE, sound

CUDA, ONEDNN = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
SETTINGS = {
    "nothing": lambda: None,
    "older": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(CUDA, "allow_tf32", True),
    "newer": lambda: setattr(CUDA, "fp32_precision", "tf32"),
    "newer, everywhere": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "exact": lambda: (setattr(CUDA, "fp32_precision", "ieee"), setattr(ONEDNN, "fp32_precision", "bf16")),
}


@pytest.fixture
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    CUDA.fp32_precision = ONEDNN.fp32_precision = torch.backends.fp32_precision = "none"


def precisions():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = None
    return older, CUDA.fp32_precision, ONEDNN.fp32_precision


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_callers_fp32_precision_can_be_read_in_a_run_and_comes_back(setting, default_precision):
    SETTINGS[setting]()
    before = precisions()
    with devices.restoring_fp32_precision():
        assert precisions() == before
        devices.prefer_tf32()
        assert precisions()[0] == ("highest" if setting == "exact" else "high")
    with devices.computing_in("tf32", torch.device("cpu")):
        assert CUDA.allow_tf32
    assert precisions() == before
    if setting == "newer, everywhere":
        torch.backends.fp32_precision = "ieee"
        assert CUDA.fp32_precision == "ieee"


def test_training_and_decoding_avoid_cudnn_attention_and_keep_a_callers_settings(
    tiny, model, manifest, tmp_path, default_precision, monkeypatch
):
    seen, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def watched(*arguments, **keywords):
        seen.add((torch.is_grad_enabled(), torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(*arguments, **keywords)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    CUDA.fp32_precision = "tf32"
    settings = {"model.pretrained": tiny, "data.train": manifest, "trainer.fast_dev_run": True}
    nemo_like.train("recipe=plain", settings, out=tmp_path / "run")
    model.transcribe(sound(0.5), RATE)
    assert seen == {(True, False), (False, False)}
    assert torch.backends.cuda.cudnn_sdp_enabled() and CUDA.fp32_precision == "tf32"


def test_cudnn_attention_stays_off_until_the_last_thread_leaves():
    with devices.without_cudnn_attention:
        (other := threading.Thread(target=devices.without_cudnn_attention.__enter__)).start()
        other.join()
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    devices.without_cudnn_attention.__exit__()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_on_a_mac_training_and_decoding_choose_the_same_device(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    trained_on = TrainerBuilder({"accelerator": "auto", "devices": 1}).preview.strategy.root_device
    assert trained_on == devices.pick_device("auto")


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 9), (0.5, 3)])
def test_free_memory_counts_torchs_cache_and_the_process_limit(fraction, expected):
    card = {
        "mem_get_info": lambda _: (7, 16),
        "memory_reserved": lambda _: 7,
        "memory_allocated": lambda _: 5,
        "get_per_process_memory_fraction": lambda _: fraction,
    }
    with mock.patch.multiple(torch.cuda, **card):
        assert devices.free_bytes(torch.device("cuda:0")) == expected
    assert devices.free_bytes(torch.device("cpu")) is None
