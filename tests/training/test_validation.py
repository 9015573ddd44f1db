import pytest

from nemo_like.training.validation import choose_window


@pytest.mark.parametrize(("fit", "expected"), [(2.0, "fit"), (7.0, "fit"), (7.1, "full")])
def test_fit_is_chosen_within_the_interval_of_full(fit, expected):
    assert (
        choose_window({"fit": {"wer": fit}, "full": {"wer": 5.0, "wer_interval": [3, 7]}}, "wer") == expected
    )
