"""Reads and writes a Canary model as a .nemo archive, without NeMo.

An archive is a tar file of a YAML config, the weights and the tokenizer. It is read member by member, and
never unpacked. Other members, such as an aligner, travel with the model as attachments.
"""

import hashlib
import io
import posixpath
import re
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import torch
import yaml

from nemo_like.audio import SAMPLE_RATE
from nemo_like.errors import InputError
from nemo_like.formats.canary_hf import (
    EMBEDDING,
    MEL_FILTERS,
    OUTPUT_WEIGHT,
    Canary,
    canary_parts,
    nemo_name,
    our_name,
)
from nemo_like.formats.weights import ConfigSection, build_network, drop_tied_output, reading
from nemo_like.logging import warn
from nemo_like.model import Attachment, Model, SearchRules
from nemo_like.nn.decoder import CANARY_STYLE, DecoderConfig
from nemo_like.nn.fastconformer import FastConformer, FastConformerConfig
from nemo_like.text.sentencepiece import SPACE, UNIFIED, UNKNOWN, SentencePieceTokenizer, parse_pieces

_CONFIG_MEMBER, _WEIGHTS_MEMBER = "model_config.yaml", "model_weights.ckpt"
_TOKENIZER_KEYS = ("model_path", "vocab_path", "spe_tokenizer_vocab")
_MAX_SMALL_MEMBER = 64 << 20
_ASR = "nemo.collections.asr"
_MODEL_CLASS = f"{_ASR}.models.aed_multitask_models.EncDecMultiTaskModel"
_TOKENIZERS = "nemo.collections.common.tokenizers.canary_tokenizer"
_LOSS = "nemo.collections.common.losses.smoothed_cross_entropy.SmoothedCrossEntropyLoss"


# Reading


def parse_yaml(text: str) -> dict[str, Any]:
    """Resolves plain `${a.b}` references. OmegaConf would also run those such as `oc.env`."""
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
        raise InputError("its config uses YAML aliases, which NeMo does not write. Save it again with NeMo.")
    root = yaml.safe_load(text)

    def resolved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        if isinstance(value, str) and (match := re.fullmatch(r"\$\{(?:model\.)?([\w.]+)\}", value)):
            found = root
            for key in match[1].split("."):
                found = found.get(key, value) if isinstance(found, dict) else value
            return value if isinstance(found, dict | list) else found
        return value

    return resolved(root)


def _parse_config(text: str) -> dict[str, Any]:
    config = parse_yaml(text)
    kind = str(config.get("target") or _MODEL_CLASS).rsplit(".", 1)[-1]
    if kind != "EncDecMultiTaskModel" or "transf_decoder" not in config:
        described = kind if kind != "EncDecMultiTaskModel" else "model with no Transformer decoder"
        raise InputError(f"it holds a {described}. Give a Canary model: CTC and transducer ones do not load.")
    return config


def _read_features(values: Mapping[str, Any]) -> dict[str, Any]:
    section = ConfigSection("preprocessor", values)
    section.only("_target_", f"{_ASR}.modules.AudioToMelSpectrogramPreprocessor")
    section.only("sample_rate", SAMPLE_RATE)
    section.only("normalize", "per_feature")
    section.only("log", True)
    section.only("frame_splicing", 1)
    section.only("mag_power", 2.0)
    section.only("log_zero_guard_type", "add")
    section.only("log_zero_guard_value", 2**-24)
    window_size = section.take("n_window_size", None) or int(section.take("window_size", 0.02) * SAMPLE_RATE)
    settings = {
        "num_mels": section.take("features", 64),
        "window_size": window_size,
        "fft_size": section.take("n_fft", None) or 1 << (window_size - 1).bit_length(),
        "hop": section.take("n_window_stride", None)
        or int(section.take("window_stride", 0.01) * SAMPLE_RATE),
        "preemphasis": float(section.take("preemph", 0.97) or 0),
        "dither": float(section.take("dither", 1e-5)),
        "pad_frames_to": max(1, int(section.take("pad_to", 16))),
    }
    # The first four shape the window and the filters, which the checkpoint stores.
    section.finish(["window", "lowfreq", "highfreq", "mel_norm", "nb_max_freq"])
    return settings


def read_encoder(config: Mapping[str, Any], output_width: int) -> dict[str, Any]:
    """The settings of our FastConformer, from the sections `encoder` and `preprocessor`."""
    ConfigSection("transf_encoder", config.get("transf_encoder")).only("num_layers", 0)
    section = ConfigSection("encoder", config["encoder"])
    section.only(
        "_target_", f"{_ASR}.modules.ConformerEncoder", f"{_ASR}.modules.conformer_encoder.ConformerEncoder"
    )
    width, kernel_size = section.take("d_model"), section.take("conv_kernel_size", 31)
    section.only("subsampling", "dw_striding", default="striding")
    section.only("self_attention_model", "rel_pos")
    section.only("att_context_size", [-1, -1], None)
    section.only("att_context_style", "regular")
    section.only("conv_norm_type", "batch_norm")
    section.only("conv_context_size", None, [kernel_size // 2] * 2)
    section.only("untie_biases", True)
    section.only("feat_out", -1, width)
    channels, has_bias = section.take("subsampling_conv_channels", -1), section.take("use_bias", True)
    settings = {
        "width": width,
        "output_width": output_width,
        "num_heads": section.take("n_heads", 4),
        "num_layers": section.take("n_layers"),
        "inner_width": width * section.take("ff_expansion_factor", 4),
        "subsampling_factor": section.only("subsampling_factor", 4, 2, 8, 16, 32),
        "subsampling_channels": width if channels == -1 else channels,
        "kernel_size": kernel_size,
        "scale_input": section.take("xscaling", True),
        "linear_bias": has_bias,
        "conv_bias": has_bias,
        "dropout": section.take("dropout", 0.1),
        "attention_dropout": section.take("dropout_att", 0.0),
    }
    # Sizes that the weights are checked against, choices of kernel, and settings of what is switched off.
    section.finish(
        [
            *("feat_in", "pos_emb_max_len", "dropout_pre_encoder", "dropout_emb", "reduction_factor"),
            *("subsampling_conv_chunking_factor", "use_pytorch_sdpa", "use_pytorch_sdpa_backends"),
            *("stochastic_depth_mode", "stochastic_depth_start_layer", "global_tokens_spacing"),
            "sync_max_audio_length",
        ]
    )
    return settings | _read_features(config["preprocessor"])


def _read_decoder(config: Mapping[str, Any], num_pieces: int) -> DecoderConfig:
    head = ConfigSection("head", config.get("head"))
    head.only("num_layers", 1)
    head.only("log_softmax", True)
    outer = ConfigSection("transf_decoder", config["transf_decoder"])
    outer.only("pre_ln_final_layer_norm", True)
    section = ConfigSection("transf_decoder.config_dict", outer.take("config_dict"))
    outer.finish(["_target_"])
    section.only("pre_ln", True, default=False)
    section.only("num_token_types", 0, default=2)
    section.only("learn_positional_encodings", False)
    section.only("pre_ln_final_layer_norm", True)
    decoder = DecoderConfig(
        vocab_size=num_pieces + -num_pieces % 8,
        width=section.take("hidden_size"),
        num_heads=section.take("num_attention_heads"),
        num_layers=section.take("num_layers"),
        inner_width=section.take("inner_size"),
        max_positions=section.take("max_sequence_length", 512),
        dropout=section.take("ffn_dropout", 0.0),
        **CANARY_STYLE | {"activation": section.only("hidden_act", "relu", "gelu")},
    )
    section.finish(["vocab_size", "embedding_dropout", "attn_score_dropout", "attn_layer_dropout"])
    return decoder


def _read_token_allowance(config: Mapping[str, Any]) -> int | None:
    decoding = config.get("decoding") or {}
    delta = (decoding.get(decoding.get("strategy", "beam")) or {}).get("max_generation_delta", 50)
    return None if delta < 0 else delta


def _tokenizer_sections(config: Mapping[str, Any]) -> Mapping[str, Any]:
    section = config["tokenizer"]
    if ConfigSection("tokenizer", section).only("type", "bpe", "agg") == "bpe":
        return {UNIFIED: section}
    for language, part in section["langs"].items():
        ConfigSection(f"tokenizer.langs.{language}", part).only("type", "bpe")
    # Unquoted, YAML reads Norwegian's code as false.
    return {"no" if language is False else language: part for language, part in section["langs"].items()}


def member_name(reference: object) -> str:
    """The archive member that a path in the config refers to."""
    return posixpath.basename(str(reference).removeprefix("nemo:"))


def read_weights(file: IO[bytes]) -> dict[str, torch.Tensor]:
    """A NeMo checkpoint's tensors, under our names."""
    stored = torch.load(file, map_location="cpu", weights_only=True)
    weights = {our_name(name): tensor for name, tensor in stored.items()}
    return weights | {MEL_FILTERS: weights[MEL_FILTERS][0]}


def _attachments(
    path: Path, members: Mapping[str, tarfile.TarInfo], used: set[str], read: Callable[[str], bytes]
) -> dict[str, Attachment]:
    """The members that the model itself does not use."""
    others = members.keys() - {_CONFIG_MEMBER, _WEIGHTS_MEMBER}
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

        config = _parse_config(read(_CONFIG_MEMBER).decode())
        sections = _tokenizer_sections(config)
        tokenizer = SentencePieceTokenizer(
            {name: parse_pieces(read(member_name(part["model_path"]))) for name, part in sections.items()}
        )
        used = {member_name(part.get(key)) for part in sections.values() for key in _TOKENIZER_KEYS}
        prompt_type = Canary.prompts[ConfigSection("model", config).only("prompt_format", *Canary.prompts)]
        decoder = _read_decoder(config, len(tokenizer.pieces))
        encoder = read_encoder(config, decoder.width)
        weights = read_weights(open_member(_WEIGHTS_MEMBER))
        drop_tied_output(weights, OUTPUT_WEIGHT)
        return Model(
            build_network(FastConformer, encoder, decoder, weights),
            tokenizer,
            prompt_type(tokenizer, languages=tokenizer.languages()),
            window="fit",
            search=SearchRules(per_token=False, token_allowance=_read_token_allowance(config)),
            attachments=_attachments(path, members, used, read),
            extras={"nemo_config": config},
        )


# Writing


def require_representable(model: Model) -> None:
    """Raises InputError if NeMo's Canary cannot hold the model."""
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


def _network_config(
    encoder: FastConformerConfig, decoder: DecoderConfig, token_allowance: int | None
) -> dict[str, Any]:
    """The sections of the config that describe the network."""
    delta = -1 if token_allowance is None else token_allowance
    dropouts = dict.fromkeys(("ffn_dropout", "attn_score_dropout", "attn_layer_dropout"), decoder.dropout)
    return {
        "target": _MODEL_CLASS,
        "sample_rate": SAMPLE_RATE,
        "model_defaults": {
            "asr_enc_hidden": encoder.width,
            "lm_enc_hidden": encoder.width,
            "lm_dec_hidden": decoder.width,
        },
        "preprocessor": {
            "_target_": f"{_ASR}.modules.AudioToMelSpectrogramPreprocessor",
            "sample_rate": SAMPLE_RATE,
            "normalize": "per_feature",
            "window_size": encoder.window_size / SAMPLE_RATE,
            "window_stride": encoder.hop / SAMPLE_RATE,
            "features": encoder.num_mels,
            "n_fft": encoder.fft_size,
            "preemph": encoder.preemphasis,
            "dither": encoder.dither,
            "pad_to": 0 if encoder.pad_frames_to == 1 else encoder.pad_frames_to,
        },
        "encoder": {
            "_target_": f"{_ASR}.modules.ConformerEncoder",
            "feat_in": encoder.num_mels,
            "n_layers": encoder.num_layers,
            "d_model": encoder.width,
            "n_heads": encoder.num_heads,
            "ff_expansion_factor": encoder.inner_width // encoder.width,
            "subsampling": "dw_striding",
            "subsampling_factor": encoder.subsampling_factor,
            "subsampling_conv_channels": encoder.subsampling_channels,
            "conv_kernel_size": encoder.kernel_size,
            "xscaling": encoder.scale_input,
            "use_bias": encoder.linear_bias,
            "dropout": encoder.dropout,
            "dropout_pre_encoder": encoder.dropout,
            "dropout_emb": 0.0,
            "dropout_att": encoder.attention_dropout,
        },
        "transf_encoder": {"num_layers": 0},
        "transf_decoder": {
            "_target_": f"{_ASR}.modules.transformer.get_nemo_transformer",
            "model_name": None,
            "pretrained": False,
            "encoder": None,
            "pre_ln_final_layer_norm": True,
            "config_dict": {
                "vocab_size": decoder.vocab_size,
                "hidden_size": decoder.width,
                "inner_size": decoder.inner_width,
                "num_layers": decoder.num_layers,
                "num_attention_heads": decoder.num_heads,
                "max_sequence_length": decoder.max_positions,
                "hidden_act": decoder.activation,
                "pre_ln": True,
                "num_token_types": 0,
                "learn_positional_encodings": False,
                "embedding_dropout": decoder.dropout,
                **dropouts,
            },
        },
        "head": {
            "_target_": f"{_ASR}.parts.submodules.token_classifier.TokenClassifier",
            "num_layers": 1,
            "log_softmax": True,
            "hidden_size": decoder.width,
            "num_classes": decoder.vocab_size,
        },
        "decoding": {
            "strategy": "beam",
            "return_best_hypothesis": True,
            "beam": {"beam_size": 1, "len_pen": 0.0, "max_generation_delta": delta},
        },
    }


def _tokenizer_members(tokenizer: SentencePieceTokenizer) -> tuple[dict[str, Any], dict[str, bytes]]:
    sections: dict[str, Any] = {}
    members: dict[str, bytes] = {}
    for name, part in tokenizer.parts.items():
        model = part.SerializeToString()
        texts = [piece.piece for piece in part.pieces if piece.type != UNKNOWN]
        # Only the .model carries ids, but NeMo wants its two word lists as well.
        vocab = (text[1:] or text if text.startswith(SPACE) else f"##{text}" for text in texts)
        contents = {
            "tokenizer.model": model,
            "vocab.txt": "".join(f"{word}\n" for word in vocab).encode(),
            "tokenizer.vocab": "".join(f"{p.piece}\t{p.score:g}\n" for p in part.pieces).encode(),
        }
        prefix = hashlib.sha256(name.encode() + model).hexdigest()[:32]
        members |= {f"{prefix}_{file}": content for file, content in contents.items()}
        paths = {key: f"nemo:{prefix}_{file}" for key, file in zip(_TOKENIZER_KEYS, contents, strict=True)}
        sections[name] = {"dir": name, "type": "bpe", **paths}
    if tokenizer.is_unified:
        custom = {"_target_": f"{_TOKENIZERS}.CanaryBPETokenizer"}
        return sections[UNIFIED] | {"custom_tokenizer": custom}, members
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


def write_archive(model: Model, path: Path) -> None:
    encoder, tokenizer, prompt = canary_parts(model, "A .nemo archive")
    weights = {name: tensor.cpu() for name, tensor in model.network.state_dict().items()}
    # NeMo takes the vocabulary's size from the tokenizer.
    num_rows = len(tokenizer.pieces) + -len(tokenizer.pieces) % 8
    for name, filler in ((EMBEDDING, 0.0), ("decoder.output_bias", -1e4)):
        kept = weights[name][:num_rows]
        weights[name] = torch.cat([kept, kept.new_full((num_rows - len(kept), *kept.shape[1:]), filler)])
    weights[OUTPUT_WEIGHT] = weights[EMBEDDING]
    weights[MEL_FILTERS] = weights[MEL_FILTERS][None]

    tokenizer_section, members = _tokenizer_members(tokenizer)
    config = {
        "label_smoothing": 0.0,
        "loss": {"_target_": _LOSS, "label_smoothing": 0.0, "pad_id": tokenizer.pad_id},
        # Training sections and prompt defaults go back as they came.
        **model.extras.get("nemo_config", {}),
        **_network_config(encoder.config, model.network.decoder.config, model.search.token_allowance),
        "prompt_format": prompt.name,
        "tokenizer": tokenizer_section,
    }
    if prompt.name == "canary2" and not config.get("prompt_defaults"):
        config["prompt_defaults"] = _prompt_defaults(model)
    # An aggregate tokenizer's ids follow the order of its languages, so keys are never sorted.
    members[_CONFIG_MEMBER] = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()

    with tarfile.open(path, "w") as archive, tempfile.TemporaryFile(dir=path.parent) as weights_file:

        def add(name: str, content: IO[bytes], size: int) -> None:
            info = tarfile.TarInfo(f"./{name}")
            info.size = size
            content.seek(0)
            archive.addfile(info, content)

        for name, content in members.items():
            add(name, io.BytesIO(content), len(content))
        torch.save({nemo_name(name): tensor for name, tensor in weights.items()}, weights_file)
        add(_WEIGHTS_MEMBER, weights_file, weights_file.tell())
        for name, attachment in model.attachments.items():
            if name not in members:
                with attachment.open() as (file, size):
                    add(name, file, size)
