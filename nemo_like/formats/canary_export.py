"""Writes a Canary model in transformers' layout, without transformers."""

from pathlib import Path

import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import mel_filters
from nemo_like.errors import InputError
from nemo_like.files import write_json
from nemo_like.formats import canary_names as names
from nemo_like.formats import pieces_json
from nemo_like.formats.canary_import import DECODER_KEYS, ENCODER_KEYS, FEATURE_KEYS, sines_first
from nemo_like.formats.nemo_export import canary_parts
from nemo_like.formats.weights import write_tensors
from nemo_like.model import Model
from nemo_like.nn.decoder import fixed_positions

# What CanaryProcessor.apply_transcription_request renders, for each prompt format.
_REQUEST = (
    "{%- set request = messages[0]['content'] | selectattr('type', 'equalto', 'text') | first -%}"
    "{%- set source = '<|' ~ request['source_language'] ~ '|>' -%}"
    "{%- set target = '<|' ~ request['target_language'] ~ '|>' -%}"
    "{%- set pnc = '<|pnc|>' if request['punctuation'] else '<|nopnc|>' -%}"
)
_TEMPLATES = {
    "canary": "<|startoftranscript|>{{ source }}"
    "{{ '<|transcribe|>' if source == target else '<|translate|>' }}{{ target }}{{ pnc }}",
    "canary2": "<|startofcontext|><|startoftranscript|><|emo:undefined|>{{ source }}{{ target }}{{ pnc }}"
    "<|noitn|><|notimestamp|><|nodiarize|>",
}


def _reordered(name: str, tensor: Tensor, order: Tensor) -> Tensor:
    """A decoder weight after the channels of the residual stream are put in `order`."""
    if not name.startswith("decoder.") or name == "decoder.output_bias":
        return tensor
    if "norm." in name or ".out." in name or ".down." in name:
        return tensor[order]
    reads_audio = "cross_attention.key" in name or "cross_attention.value" in name
    return tensor if reads_audio or tensor.ndim == 1 else tensor[:, order]


def _has_interleaved_positions(model: Model) -> bool:
    """NeMo's table alternates sines and cosines, and transformers' has the sines first."""
    positions = model.network.decoder.positions.detach().cpu()
    return torch.allclose(positions, fixed_positions(*positions.shape), atol=1e-3)


def require_representable(model: Model) -> None:
    encoder, _, _ = canary_parts(model, "transformers")
    config, decoder = encoder.config, model.network.decoder.config
    if not isinstance(encoder.projection, torch.nn.Identity):
        raise InputError(
            "transformers' Canary has no projection between its encoder and decoder, and this model has one "
            f"({config.width} to {decoder.width} channels). Use --to nemo."
        )
    # transformers stores no filters, window or positions, so ours must be the ones that it computes.
    weights, table = model.network.state_dict(), fixed_positions(decoder.max_positions, decoder.width)
    computed = {
        names.POSITIONS: table if _has_interleaved_positions(model) else table[:, sines_first(decoder.width)],
        names.MEL_FILTERS: mel_filters(config.num_mels, config.fft_size),
        names.WINDOW: torch.hann_window(config.window_size, periodic=False),
    }
    for name, expected in computed.items():
        if not torch.allclose(weights[name].cpu(), expected, atol=2e-3):
            raise InputError(
                f"transformers' Canary computes its own {name}, and this model's differs. Use --to nemo."
            )


def _weights(model: Model) -> dict[str, Tensor]:
    computed = (names.POSITIONS, names.MEL_FILTERS, names.WINDOW)
    weights = {name: t.cpu() for name, t in model.network.state_dict().items() if name not in computed}
    if not _has_interleaved_positions(model):
        return weights
    order = sines_first(model.network.decoder.config.width)
    return {name: _reordered(name, tensor, order) for name, tensor in weights.items()}


def write_folder(model: Model, folder: Path) -> None:
    encoder, tokenizer, prompt = canary_parts(model, "transformers")
    decoder, weights = model.network.decoder.config, _weights(model)
    first = model.prompt.encode(model.prompt.resolve({"source_lang": model.prompt.languages[0]}))[0]
    ids = {
        "bos_token_id": tokenizer.token_id("<|startoftranscript|>"),
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": tokenizer.pad_id,
    }
    encoder_config = {key: getattr(encoder.config, ours) for ours, (key, _) in ENCODER_KEYS.items()}
    decoder_config = {key: getattr(decoder, ours) for ours, (key, _) in DECODER_KEYS.items()}
    decoder_config |= {
        "num_key_value_heads": decoder.num_heads,
        "head_dim": decoder.width // decoder.num_heads,
    }
    config = {
        "architectures": ["CanaryForConditionalGeneration"],
        "model_type": "canary",
        "encoder_config": {"model_type": "parakeet_encoder", "layerdrop": 0.0, **encoder_config},
        "decoder_config": {"hidden_act": decoder.activation, **decoder_config, **ids},
        "vocab_size": decoder.vocab_size,
        "tie_word_embeddings": decoder.tied_output,
        "decoder_start_token_id": first,
        **ids,
    }
    features = {
        "feature_extractor_type": "ParakeetFeatureExtractor",
        "processor_class": "CanaryProcessor",
        "feature_size": encoder.config.num_mels,
        "sampling_rate": SAMPLE_RATE,
        **{key: getattr(encoder.config, ours) for ours, (key, _) in FEATURE_KEYS.items()},
    }
    special = {"bos_token": "<|startoftranscript|>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    write_json(folder / "config.json", config)
    write_json(
        folder / "generation_config.json",
        ids | {"decoder_start_token_id": first, "max_length": decoder.max_positions},
    )
    write_json(folder / "preprocessor_config.json", features)
    write_json(folder / "tokenizer_config.json", special | {"tokenizer_class": "TokenizersBackend"})
    opening = "▁" if tokenizer.is_unified else ""
    (folder / "chat_template.jinja").write_text(_REQUEST + opening + _TEMPLATES[prompt], encoding="utf-8")
    pieces_json.write(tokenizer).save(str(folder / "tokenizer.json"))
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    write_tensors(
        folder / "model.safetensors", {names.transformers_name(name): t for name, t in weights.items()}
    )
