"""Moves trained weights back towards the starting model's (Wortsman et al., 2022), to keep what it knew."""

import copy
import dataclasses

from nemo_like.model import Model


def blended(start: Model, trained: Model, share: float) -> Model:
    """It decodes as `trained` does."""
    first, tensors = start.network.state_dict(), trained.network.state_dict(keep_vars=True)
    network = copy.deepcopy(trained.network, {id(tensor): tensor for tensor in tensors.values()})
    weights = {
        name: first[name].to(tensor.device).lerp(tensor, share) if tensor.is_floating_point() else tensor
        for name, tensor in trained.network.state_dict().items()
    }
    network.load_state_dict(weights, assign=True)
    return dataclasses.replace(trained, network=network)
