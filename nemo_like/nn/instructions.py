"""What this processor can do in bf16."""

from functools import cache

import torch


def _says(name: str) -> bool:
    """These checks are private, so a later torch may lack one."""
    return getattr(torch.cpu, name, bool)()


@cache
def has_bf16() -> bool:
    return _says("_is_amx_tile_supported") or _says("_is_avx512_bf16_supported")


@cache
def has_amx() -> bool:
    """A virtual machine can list it, and still refuse its use."""
    return _says("_is_amx_tile_supported") and _says("_init_amx")
