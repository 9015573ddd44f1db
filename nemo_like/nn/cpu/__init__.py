"""Fast paths, mostly for processors. They are passes over a finished network, which needs none of them."""

from torch import nn


def is_ours(module: nn.Module) -> bool:
    """The passes leave a user's own modules whole, since those may use their layers in any way."""
    return type(module).__module__.startswith("nemo_like.nn.")
