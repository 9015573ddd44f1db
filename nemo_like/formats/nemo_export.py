"""Writes a Canary model as a .nemo archive, without NeMo."""

import hashlib
import io
import tarfile
import tempfile
from pathlib import Path
from typing import IO, Any

import torch
import yaml

from nemo_like import registry as parts
from nemo_like.errors import InputError
from nemo_like.formats import canary_names as names
from nemo_like.formats import nemo_config
from nemo_like.formats.attachments import open_attachment
from nemo_like.formats.nemo_import import CONFIG_MEMBER, TOKENIZER_KEYS, WEIGHTS_MEMBER
from nemo_like.model import Model
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.text import pieces
from nemo_like.text.canary import UNIFIED, CanaryTokenizer

_TOKENIZERS = "nemo.collections.common.tokenizers.canary_tokenizer"
_LOSS = "nemo.collections.common.losses.smoothed_cross_entropy.SmoothedCrossEntropyLoss"


def canary_parts(model: Model, target: str) -> tuple[FastConformer, CanaryTokenizer, str]:
    """The encoder, the tokenizer and the prompt's name, if all three are ones that other runtimes have."""
    encoder, tokenizer = model.network.encoder, model.tokenizer
    prompt = parts.name_of(model.prompt, parts.PROMPTS)
    if type(encoder) is not FastConformer or prompt not in ("canary", "canary2"):
        raise InputError(
            f"{target} cannot hold this model: it needs the fastconformer encoder and a canary prompt, and "
            f"this has {parts.name_of(encoder, parts.ENCODERS)} and {prompt}."
        )
    decoder = model.network.decoder.config
    for name in ("key_bias", "embedding_norm", "output_bias"):
        if not getattr(decoder, name):
            raise InputError(
                f"{target} cannot hold a decoder without {name}. Keep the model as a saved folder."
            )
    assert isinstance(tokenizer, CanaryTokenizer)
    return encoder, tokenizer, prompt


def _tokenizer_members(tokenizer: CanaryTokenizer) -> tuple[dict[str, Any], dict[str, bytes]]:
    sections: dict[str, Any] = {}
    members: dict[str, bytes] = {}
    for name, part in tokenizer.parts.items():
        model = part.SerializeToString()
        texts = [piece.piece for piece in part.pieces if piece.type != pieces.UNKNOWN]
        # Only the .model carries ids, but NeMo wants its two word lists as well.
        vocab = (text[1:] or text if text.startswith(pieces.SPACE) else f"##{text}" for text in texts)
        contents = {
            "tokenizer.model": model,
            "vocab.txt": "".join(f"{word}\n" for word in vocab).encode(),
            "tokenizer.vocab": "".join(f"{p.piece}\t{p.score:g}\n" for p in part.pieces).encode(),
        }
        prefix = hashlib.sha256(name.encode() + model).hexdigest()[:32]
        members |= {f"{prefix}_{file}": content for file, content in contents.items()}
        paths = {key: f"nemo:{prefix}_{file}" for key, file in zip(TOKENIZER_KEYS, contents, strict=True)}
        sections[name] = {"dir": name, "type": "bpe", **paths}
    if tokenizer.is_unified:
        return sections[UNIFIED] | {
            "custom_tokenizer": {"_target_": f"{_TOKENIZERS}.CanaryBPETokenizer"}
        }, members
    wrapper = {"_target_": f"{_TOKENIZERS}.CanaryTokenizer", "tokenizers": None}
    return {"dir": None, "type": "agg", "langs": sections, "custom_tokenizer": wrapper}, members


def _prompt_defaults(model: Model) -> list[dict[str, Any]]:
    """NeMo has fallbacks for files. To transcribe samples, it needs a value for every slot of canary2."""
    language = "en" if "en" in model.prompt.languages else model.prompt.languages[0]
    names = {"source_lang": language, "target_lang": language, "emotion": "emo:undefined", "pnc": "pnc"}
    names |= {name: f"no{name}" for name in ("itn", "timestamp", "diarize")}
    slots = {slot: f"<|{name}|>" for slot, name in names.items()}
    return [
        {"role": "user", "slots": {"decodercontext": "", **slots}},
        {"role": "user_partial", "slots": {"decodercontext": ""}},
    ]


def require_representable(model: Model) -> None:
    encoder, _, _ = canary_parts(model, "A .nemo archive")
    config, decoder = encoder.config, model.network.decoder.config
    obstacles = {
        "an output layer apart from the embedding": not decoder.tied_output,
        "a projection between equal widths": config.always_project and config.width == config.output_width,
        "a silu decoder": decoder.activation == "silu",
        "biases in only some encoder layers": config.linear_bias != config.conv_bias,
        "an inner width that is no multiple of the width": config.inner_width % config.width,
    }
    for obstacle in (text for text, applies in obstacles.items() if applies):
        raise InputError(
            f"NeMo's Canary cannot have {obstacle}, as this model does. Keep it as a saved folder."
        )


def write_archive(model: Model, path: Path) -> None:
    encoder, tokenizer, prompt = canary_parts(model, "A .nemo archive")
    weights = {name: tensor.cpu() for name, tensor in model.network.state_dict().items()}
    # NeMo takes the vocabulary's size from the tokenizer.
    num_rows = len(tokenizer.pieces) + -len(tokenizer.pieces) % 8
    for name, filler in ((names.EMBEDDING, 0.0), ("decoder.output_bias", -1e4)):
        kept = weights[name][:num_rows]
        weights[name] = torch.cat([kept, kept.new_full((num_rows - len(kept), *kept.shape[1:]), filler)])
    weights[names.OUTPUT_WEIGHT] = weights[names.EMBEDDING]
    weights[names.MEL_FILTERS] = weights[names.MEL_FILTERS][None]

    tokenizer_section, members = _tokenizer_members(tokenizer)
    config = {
        "label_smoothing": 0.0,
        "loss": {"_target_": _LOSS, "label_smoothing": 0.0, "pad_id": tokenizer.pad_id},
        # Training sections and prompt defaults go back as they came.
        **model.extras.get("nemo_config", {}),
        **nemo_config.write(encoder.config, model.network.decoder.config, model.search.token_allowance),
        "prompt_format": prompt,
        "tokenizer": tokenizer_section,
    }
    if prompt == "canary2" and not config.get("prompt_defaults"):
        config["prompt_defaults"] = _prompt_defaults(model)
    # An aggregate tokenizer's ids follow the order of its languages, so keys are never sorted.
    members[CONFIG_MEMBER] = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()

    with tarfile.open(path, "w") as archive, tempfile.TemporaryFile(dir=path.parent) as weights_file:

        def add(name: str, content: IO[bytes], size: int) -> None:
            info = tarfile.TarInfo(f"./{name}")
            info.size = size
            content.seek(0)
            archive.addfile(info, content)

        for name, content in members.items():
            add(name, io.BytesIO(content), len(content))
        torch.save({names.nemo_name(name): tensor for name, tensor in weights.items()}, weights_file)
        add(WEIGHTS_MEMBER, weights_file, weights_file.tell())
        for name, attachment in model.attachments.items():
            if name not in members:
                with open_attachment(attachment) as (file, size):
                    add(name, file, size)
