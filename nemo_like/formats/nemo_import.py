"""Reads a .nemo archive without NeMo, member by member. Nothing is unpacked."""

import posixpath
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from nemo_like import registry as parts
from nemo_like.errors import InputError
from nemo_like.formats import canary_names as names
from nemo_like.formats import nemo_config
from nemo_like.formats.sections import Section
from nemo_like.formats.weights import build_network, drop_tied_output, reading
from nemo_like.logging import warn
from nemo_like.model import Attachment, Model, SearchRules
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.text import pieces
from nemo_like.text.canary import UNIFIED, CanaryTokenizer

CONFIG_MEMBER, WEIGHTS_MEMBER = "model_config.yaml", "model_weights.ckpt"
TOKENIZER_KEYS = ("model_path", "vocab_path", "spe_tokenizer_vocab")
_MAX_SMALL_MEMBER = 64 << 20


def _tokenizer_sections(config: Mapping[str, Any]) -> Mapping[str, Any]:
    section = config["tokenizer"]
    if Section("tokenizer", section).only("type", "bpe", "agg") == "bpe":
        return {UNIFIED: section}
    for language, part in section["langs"].items():
        Section(f"tokenizer.langs.{language}", part).only("type", "bpe")
    # Unquoted, YAML reads Norwegian's code as false.
    return {"no" if language is False else language: part for language, part in section["langs"].items()}


def _member_name(reference: object) -> str:
    return posixpath.basename(str(reference).removeprefix("nemo:"))


def _build(config: dict[str, Any], tokenizer: CanaryTokenizer, weights_file: IO[bytes]) -> Model:
    prompt_name = Section("model", config).only("prompt_format", "canary", "canary2")
    decoder = nemo_config.read_decoder(config, len(tokenizer.pieces))
    encoder = nemo_config.read_encoder(config, decoder.width)
    stored = torch.load(weights_file, map_location="cpu", weights_only=True)
    weights = {names.our_name(name): tensor for name, tensor in stored.items()}
    weights[names.MEL_FILTERS] = weights[names.MEL_FILTERS][0]
    drop_tied_output(weights, names.OUTPUT_WEIGHT)
    return Model(
        build_network(FastConformer, encoder, decoder, weights),
        tokenizer,
        parts.PROMPTS[prompt_name](tokenizer, languages=tokenizer.languages()),
        window="fit",
        search=SearchRules(per_token=False, token_allowance=nemo_config.read_token_allowance(config)),
        extras={"nemo_config": config},
    )


def _unused(
    path: Path, members: Mapping[str, tarfile.TarInfo], used: set[str], read: Callable[[str], bytes]
) -> dict[str, Attachment]:
    others = members.keys() - {CONFIG_MEMBER, WEIGHTS_MEMBER}
    # A bundled model's config can name the main model's tokenizer files too.
    configs = b"".join(read(name) for name in others if name.endswith(".yaml"))
    kept = {}
    for name in sorted(others):
        if name.startswith(("/", "../")):
            warn(f"{path}: its member {name} points outside the archive, and is left out.")
        elif name not in used or name.encode() in configs:
            kept[name] = Attachment(path.resolve(), members[name].name)
    return kept


def load_archive(path: Path) -> Model:
    with reading(path), tarfile.open(path) as archive:
        members = {posixpath.normpath(member.name): member for member in archive if member.isfile()}

        def open_member(name: str) -> IO[bytes]:
            if name not in members or (content := archive.extractfile(members[name])) is None:
                raise InputError(f"the archive has no member {name}. Download or save it again.")
            return content

        def read(name: str) -> bytes:
            if len(content := open_member(name).read(_MAX_SMALL_MEMBER + 1)) > _MAX_SMALL_MEMBER:
                raise InputError(f"its member {name} is over 64 MB. Give a Canary model's archive.")
            return content

        config = nemo_config.parse(read(CONFIG_MEMBER).decode())
        sections = _tokenizer_sections(config)
        tokenizer = CanaryTokenizer(
            {
                name: pieces.parse(read(_member_name(section["model_path"])))
                for name, section in sections.items()
            }
        )
        model = _build(config, tokenizer, open_member(WEIGHTS_MEMBER))
        used = {_member_name(section.get(key)) for section in sections.values() for key in TOKENIZER_KEYS}
        model.attachments = _unused(path, members, used, read)
        return model
