"""Writes a Whisper model as a transformers folder, without transformers."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from nemo_like.audio import SAMPLE_RATE
from nemo_like.files import write_json
from nemo_like.formats import whisper_names as names
from nemo_like.formats.weights import write_tensors
from nemo_like.model import Model
from nemo_like.nn.whisper_encoder import FFT_SIZE, HOP
from nemo_like.text.whisper_prompt import WhisperPrompt
from nemo_like.text.whisper_tokenizer import WhisperTokenizer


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
    tokenizer, encoder, decoder = model.tokenizer, model.network.encoder, model.network.decoder
    assert isinstance(tokenizer, WhisperTokenizer)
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
    features = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
        "feature_size": encoder.settings["num_mels"],
        "sampling_rate": SAMPLE_RATE,
        "chunk_length": encoder.max_samples // SAMPLE_RATE,
        "hop_length": HOP,
        "n_fft": FFT_SIZE,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", token_ids | _generation_config(model, tokenizer))
    write_json(folder / "preprocessor_config.json", features)
    _write_tokenizer(tokenizer, folder)
    weights = model.network.state_dict()
    del weights[names.MEL_FILTERS]
    write_tensors(folder / "model.safetensors", {names.their_name(name): t for name, t in weights.items()})
