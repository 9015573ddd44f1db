from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.nn import loss
from nemo_like.nn.loss import IGNORED, soft_targets_of, summed_cross_entropy, summed_divergence
from tests.helpers import assert_close

VOCABULARY = 50


def plain(hidden, weight, bias, targets):
    return F.cross_entropy(
        F.linear(hidden, weight, bias).float().flatten(0, 1), targets.flatten(), reduction="sum"
    )


def case(seed, time=7, ignored=0.3):
    torch.manual_seed(seed)
    targets = torch.randint(VOCABULARY, (3, time)).masked_fill(torch.rand(3, time) < ignored, IGNORED)
    return torch.randn(3, time, 8), torch.randn(VOCABULARY, 8), torch.randn(VOCABULARY), targets


def results(function, hidden, weight, bias, targets, trained=(True, True, True), dtype=None):
    pairs = zip((hidden, weight, bias), trained, strict=True)
    leaves = [None if flag is None else tensor.clone().requires_grad_(flag) for tensor, flag in pairs]
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        value = function(*leaves, targets)
    if value.requires_grad:
        (value * 0.3).backward()
    return [value, *(leaf.grad for leaf in leaves if leaf is not None and leaf.grad is not None)]


@settings(max_examples=40)
@given(
    st.integers(0, 100),
    st.integers(1, 30),
    st.sampled_from([0, 0.3, 1]),
    st.tuples(st.booleans(), st.booleans(), st.none() | st.booleans()),
)
def test_the_loss_and_its_gradients_are_the_plain_ones(seed, rows_at_once, ignored, trained):
    inputs = case(seed, ignored=ignored)
    with mock.patch.object(loss, "_LOGITS_AT_ONCE", rows_at_once * VOCABULARY):
        ours = results(summed_cross_entropy, *inputs, trained)
    for pair in zip(ours, results(plain, *inputs, trained), strict=True):
        assert_close(*pair, tolerance=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_it_follows_autocast(dtype, tolerance):
    ours, theirs = (results(function, *case(0), dtype=dtype) for function in (summed_cross_entropy, plain))
    assert ours[0] != results(plain, *case(0))[0]
    for pair in zip(ours, theirs, strict=True):
        assert pair[0].dtype == torch.float32
        assert_close(*pair, tolerance=tolerance)


def test_only_a_piece_of_the_logits_is_made_at_a_time(monkeypatch):
    sizes, linear = [], F.linear
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 40 * VOCABULARY)
    monkeypatch.setattr(F, "linear", lambda rows, *rest: sizes.append(len(rows)) or linear(rows, *rest))
    results(summed_cross_entropy, *case(0, time=30, ignored=0))
    assert sizes == [40, 40, 10]


def test_the_operator_keeps_torchs_rules():
    hidden, weight, bias, targets = case(0)
    arguments = (hidden[0].requires_grad_(), weight.requires_grad_(), bias, targets[0], 0.1, torch.float32)
    outcomes = torch.library.opcheck(loss._loss_and_gradients, (*arguments, [True, True, False]))
    assert set(outcomes.values()) == {"SUCCESS"}


@given(st.integers(0, 1_000), st.floats(0.1, 8))
def test_the_divergence_is_zero_at_the_teacher_and_bounded_by_the_true_one(seed, spread):
    teacher, student = spread * torch.randn(2, 6, 200, generator=torch.Generator().manual_seed(seed))
    true = (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum()
    assert abs(summed_divergence(teacher, soft_targets_of(teacher))) < 0.02
    assert -0.02 < summed_divergence(student, soft_targets_of(teacher)) <= true * 1.01 + 0.02
