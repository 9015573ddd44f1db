"""Writes a Whisper model as a transformers folder, without transformers."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from nemo_like import registry as parts
from nemo_like.audio import SAMPLE_RATE
from nemo_like.errors import InputError
from nemo_like.files import write_json
from nemo_like.formats import whisper_names as names
from nemo_like.formats.weights import write_tensors
from nemo_like.model import Model
from nemo_like.nn.decoder import CANARY_STYLE, DecoderConfig
from nemo_like.nn.whisper_encoder import FFT_SIZE, HOP, WhisperEncoder
from nemo_like.text.whisper import WhisperPrompt, WhisperTokenizer


def whisper_parts(model: Model, target: str) -> tuple[WhisperEncoder, WhisperTokenizer, WhisperPrompt]:
    """The encoder, the tokenizer and the prompt, if the whole model is one that other runtimes have."""
    encoder, tokenizer, prompt = model.network.encoder, model.tokenizer, model.prompt
    if not (
        type(encoder) is WhisperEncoder
        and type(prompt) is WhisperPrompt
        and isinstance(tokenizer, WhisperTokenizer)
    ):
        raise InputError(
            f"{target} cannot hold this model: it needs Whisper's encoder, tokenizer and prompt, and has "
            f"{parts.name_of(encoder, parts.ENCODERS)}, {parts.name_of(tokenizer, parts.TOKENIZERS)} and "
            f"{parts.name_of(prompt, parts.PROMPTS)}. A Canary model exports to nemo or transformers."
        )
    for name in (*CANARY_STYLE, "tied_output"):
        if (value := getattr(model.network.decoder.config, name)) != getattr(DecoderConfig, name):
            raise InputError(
                f"{target} cannot hold a Whisper decoder whose {name} is {value}. Keep it as a saved folder."
            )
    return encoder, tokenizer, prompt


def feature_config(encoder: WhisperEncoder) -> dict[str, Any]:
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
        "feature_size": encoder.config.num_mels,
        "sampling_rate": SAMPLE_RATE,
        "chunk_length": encoder.max_samples // SAMPLE_RATE,
        "hop_length": HOP,
        "n_fft": FFT_SIZE,
    }


def _generation_config(model: Model, tokenizer: WhisperTokenizer) -> dict[str, Any]:
    probe = model.prompt.language_probe
    config = {
        **{key: model.extras[key] for key in names.CARRIED_KEYS if key in model.extras},
        "suppress_tokens": model.suppressed_tokens,
        "begin_suppress_tokens": model.suppressed_first_tokens,
        "is_multilingual": probe is not None,
        "max_length": model.max_tokens,
        "no_timestamps_token_id": tokenizer.token_id("<|notimestamps|>"),
        "prev_sot_token_id": tokenizer.special_ids.get("<|startofprev|>"),
        "return_timestamps": False,
    }
    if probe is not None:
        transcribe, translate = tokenizer.token_id("<|transcribe|>"), tokenizer.token_id("<|translate|>")
        config["lang_to_id"] = {f"<|{code}|>": token for code, token in probe.tokens.items()}
        if isinstance(model.prompt, WhisperPrompt) and model.prompt.added:
            config[names.ADDED_LANGUAGES_KEY] = model.prompt.added
            # A token that was taken over answers to its own name too.
            config["lang_to_id"] |= {
                f"<|{old}|>": probe.tokens[new] for new, old in model.prompt.added.items()
            }
        config["task_to_id"] = {"transcribe": transcribe, "translate": translate}
        # Without this, transformers leaves the task out of the prompt when it detects the language.
        config["forced_decoder_ids"] = [[1, None], [2, transcribe]]
        language, task = model.prompt.default_language, model.prompt.default_task
        if language or task:
            config |= {"language": language and f"<|{language}|>", "task": task or "transcribe"}
    return config


def _write_tokenizer(tokenizer: WhisperTokenizer, folder: Path) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    # vocab.json and merges.txt, for tools that do not read tokenizer.json.
    tokenizers.Tokenizer.from_str(tokenizer.definition).model.save(str(folder))
    added = json.loads(tokenizer.definition)["added_tokens"]
    config = {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "<|endoftext|>"),
        "add_prefix_space": False,
        "additional_special_tokens": [token["content"] for token in added if token["special"]],
        "added_tokens_decoder": {str(token.pop("id")): token for token in added},
        "clean_up_tokenization_spaces": False,
        "processor_class": "WhisperProcessor",
        "tokenizer_class": "WhisperTokenizer",
    }
    write_json(folder / "tokenizer_config.json", config)


def write_folder(model: Model, folder: Path) -> None:
    encoder, tokenizer, _ = whisper_parts(model, "transformers")
    decoder = model.network.decoder
    token_ids = {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_id),
        "decoder_start_token_id": tokenizer.token_id("<|startoftranscript|>"),
    }
    config = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "activation_function": "gelu",
        "is_encoder_decoder": True,
        **{key: encoder.settings[ours] for ours, key in names.ENCODER_KEYS.items()},
        **{key: getattr(decoder.config, ours) for ours, key in names.DECODER_KEYS.items()},
        **token_ids,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", token_ids | _generation_config(model, tokenizer))
    write_json(folder / "preprocessor_config.json", feature_config(encoder))
    _write_tokenizer(tokenizer, folder)
    weights = model.network.state_dict()
    del weights[names.MEL_FILTERS]
    write_tensors(folder / "model.safetensors", {names.their_name(name): t for name, t in weights.items()})
