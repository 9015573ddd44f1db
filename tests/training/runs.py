"""Ending a run, and comparing it with another."""

import torch

import nemo_like
from nemo_like.training.compose import Command
from tests.helpers import (
    read_metrics,
    same_weights,
)


def compose_settings(*layers):
    return Command(*layers).settings()


def crash(*_, **__):
    raise ZeroDivisionError


def last(folder):
    return nemo_like.load(folder / "checkpoints/last.ckpt")


def assert_same_run(tmp_path):
    folders = [tmp_path / "run", tmp_path / "unbroken"]
    assert same_weights(*map(last, folders)) and same_weights(*map(nemo_like.load, folders))
    assert read_metrics(folders[0]) == read_metrics(folders[1])
    assert len({torch.load(folder / "checkpoints/last.ckpt")["global_step"] for folder in folders}) == 1
