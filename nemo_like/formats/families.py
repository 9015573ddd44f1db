"""The model families, and the tables of their parts, to which a user adds their own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_like.errors import InputError
from nemo_like.files import read_json
from nemo_like.formats.canary_hf import Canary
from nemo_like.formats.whisper_hf import Whisper
from nemo_like.nn.encoder import Encoder
from nemo_like.registry import Class, Family, Registry, import_plugins
from nemo_like.text.prompt import PromptFormat
from nemo_like.text.tokenizer import Tokenizer

ENCODERS = Registry("encoder", Encoder)
TOKENIZERS = Registry("tokenizer", Tokenizer)
PROMPTS = Registry("prompt format", PromptFormat)
# By each `model_type` that the family reads.
FAMILIES = Registry("model family", Family)


def register_encoder(name: str) -> Callable[[Class], Class]:
    """A class decorator. `model.encoder.name` can then be `name`."""
    return ENCODERS.register(name)


def register_prompt_format(name: str) -> Callable[[Class], Class]:
    """A class decorator. `model.prompt` can then be `name`."""
    return PROMPTS.register(name)


def register_family(family: type[Family]) -> type[Family]:
    """A class decorator. Its folders then load, and its models save, by the names of its parts."""
    for registry, parts in (
        (ENCODERS, family.encoders),
        (TOKENIZERS, family.tokenizers),
        (PROMPTS, family.prompts),
        (FAMILIES, dict.fromkeys(family.model_types, family)),
    ):
        for name, part in parts.items():
            registry.register(name)(part)
    return family


register_family(Whisper)
register_family(Canary)


def family_of(encoder_type: type[Encoder]) -> Family:
    """The family that has this encoder, or else its nearest base class."""
    families = (f for base in encoder_type.__mro__ for f in FAMILIES.values() if base in f.encoders.values())
    return next(families, Family)()


def read_config(path: Path) -> tuple[Family, dict[str, Any]]:
    """A transformers folder's config.json, and the family that reads that folder."""
    config = read_json(path)
    model_type = config.get("model_type")
    if str(model_type) not in FAMILIES:
        import_plugins()
    if str(model_type) not in FAMILIES:
        raise InputError(f"{path}: model_type is {model_type!r}. Give a model of type {', '.join(FAMILIES)}.")
    return FAMILIES[str(model_type)](), config
