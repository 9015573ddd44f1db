"""The Whisper family, and the reading and writing of its transformers folder, without transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import tokenizers
from safetensors import SafetensorError
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import mel_filters
from nemo_like.errors import InputError
from nemo_like.files import cache_folder, read_json, read_text, staged_file, write_json
from nemo_like.formats import hf
from nemo_like.formats.weights import (
    ConfigSection,
    build_network,
    drop_tied_output,
    read_tensors,
    reading,
    write_tensors,
)
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.decoder import CANARY_STYLE, DecoderConfig
from nemo_like.nn.whisper import FFT_SIZE, HOP, WhisperEncoder
from nemo_like.registry import Family
from nemo_like.text.languages import resolve_language
from nemo_like.text.prompt import PromptFormat, asks_translation
from nemo_like.text.whisper import WhisperPrompt, WhisperTokenizer

# The parts of a weight's name: ours, then theirs. Each is matched between dots.
_NAMES = (
    ("self_attention_norm", "self_attn_layer_norm"),
    ("cross_attention_norm", "encoder_attn_layer_norm"),
    ("feed_forward_norm", "final_layer_norm"),
    ("self_attention", "self_attn"),
    ("cross_attention", "encoder_attn"),
    ("feed_forward.up", "fc1"),
    ("feed_forward.down", "fc2"),
    ("query", "q_proj"),
    ("key", "k_proj"),
    ("value", "v_proj"),
    ("out", "out_proj"),
    ("norm", "layer_norm"),
    ("positions", "embed_positions.weight"),
    ("embedding", "embed_tokens.weight"),
)
MEL_FILTERS = "encoder.features.mel_filters"
# Our config fields and their keys in config.json.
_ENCODER_KEYS = {
    "num_mels": "num_mel_bins",
    "width": "d_model",
    "num_heads": "encoder_attention_heads",
    "num_layers": "encoder_layers",
    "inner_width": "encoder_ffn_dim",
    "max_positions": "max_source_positions",
}
_DECODER_KEYS = {
    "vocab_size": "vocab_size",
    "width": "d_model",
    "num_heads": "decoder_attention_heads",
    "num_layers": "decoder_layers",
    "inner_width": "decoder_ffn_dim",
    "max_positions": "max_target_positions",
}
# Our own key in generation_config.json, which transformers keeps and ignores.
_ADDED_LANGUAGES_KEY = "nemo_like_added_languages"
# Settings in generation_config.json that we do not use, and hand on to an export.
_CARRIED_KEYS = ("alignment_heads", "max_initial_timestamp_index")
_ENGLISH_ONLY_VOCAB_SIZE = 51_864


class Whisper(Family):
    """OpenAI's Whisper in every size, and the models that are distilled or fine-tuned from it."""

    encoders: ClassVar = {"whisper": WhisperEncoder}
    tokenizers: ClassVar = {"whisper": WhisperTokenizer}
    prompts: ClassVar = {"whisper": WhisperPrompt}
    model_types = ("whisper",)
    trains_from_scratch = False

    def load_folder(self, folder: Path, config: Mapping[str, Any], spares: Sequence[Path]) -> Model:
        return _load_folder(folder, config, spares)

    def to_peft_name(self, layer: str) -> str:
        return _their_name(layer)

    def from_peft_name(self, layer: str) -> str:
        return _our_name(layer)

    def saved_prompt_settings(self, prompt: PromptFormat, folder: Path) -> dict[str, Any]:
        return _saved_defaults(prompt, folder, {}) if isinstance(prompt, WhisperPrompt) else {}


def _our_name(name: str) -> str:
    dotted = f".{name.removeprefix('model.')}."
    for ours, theirs in _NAMES:
        dotted = dotted.replace(f".{theirs}.", f".{ours}.")
    return dotted.strip(".")


def _their_name(name: str) -> str:
    dotted = f"model.{name}."
    for ours, theirs in _NAMES:
        dotted = dotted.replace(f".{ours}.", f".{theirs}.")
    return dotted.strip(".")


# Reading


def cached_mel_filters(num_mels: int) -> Tensor:
    """A folder has no mel filters, and importing librosa to make them is a quarter of a short job."""
    path = cache_folder() / f"mel-filters-1-{num_mels}.safetensors"
    with suppress(InputError, KeyError):
        return read_tensors(path)["filters"]
    filters = mel_filters(num_mels, FFT_SIZE)
    with suppress(OSError, SafetensorError), staged_file(path) as staging:
        write_tensors(staging, {"filters": filters})
    return filters


def _read_tokenizer(files: Sequence[Path]) -> WhisperTokenizer:
    if len(files) == 1:
        with reading(files[0]):
            return WhisperTokenizer(read_text(files[0], "utf-8"))
    vocab, merges, added = files
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    ids = read_json(added)
    if (end := bpe.token_to_id("<|endoftext|>")) is not None:
        ids["<|endoftext|>"] = end
    for token in sorted(ids, key=ids.__getitem__):
        # As in the released files, time tokens and ordinary words are not marked special.
        is_special = re.fullmatch(r"<\|[a-z]+\|>", token) is not None
        bpe.add_tokens([tokenizers.AddedToken(token, special=is_special, normalized=False)])
        if bpe.token_to_id(token) != ids[token]:
            raise InputError(f"{added} does not continue {vocab.name}. Use files that were saved together.")
    return WhisperTokenizer(bpe.to_str())


def _read_generation(folder: Path) -> dict[str, Any]:
    path = hf.find_file(folder, hf.GENERATION_FILE)
    return {} if path is None else read_json(path)


def _forced(config: Mapping[str, Any], prompt: WhisperPrompt) -> tuple[str | None, str | None]:
    """The language and task in `forced_decoder_ids`, where older releases of transformers save them."""
    assert prompt.language_probe is not None
    ids = [token for _, token in config.get("forced_decoder_ids") or ()]
    language = next((code for code, token in prompt.language_probe.tokens.items() if token in ids), None)
    return language, "translate" if prompt.tokenizer.token_id("<|translate|>") in ids else None


def _saved_request(
    generation: Mapping[str, Any], config: Mapping[str, Any], prompt: WhisperPrompt
) -> tuple[Any, Any]:
    """The language and task as they are saved, in whichever of transformers' ways. Either may be None."""
    if generation.get("language") or generation.get("task"):
        return generation.get("language"), generation.get("task")
    for settings in (generation, config):
        language, task = _forced(settings, prompt)
        # Every stock config.json forces English, and a generation config that was made from one repeats it.
        is_stock = language == "en" and (settings is config or settings.get("_from_model_config"))
        if (language or task) and not is_stock:
            return language, task
    return None, None


def _saved_defaults(prompt: WhisperPrompt, folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """The language and task that are saved in a folder, if any are, as settings of the prompt."""
    if not prompt.multilingual:
        return {}
    language, task = _saved_request(_read_generation(folder), config, prompt)
    if isinstance(language, list):  # One for each clip of some batch.
        language = language[0] if len(set(language)) == 1 else None
    defaults: dict[str, Any] = {}
    try:
        if task:
            defaults["default_task"] = "translate" if asks_translation(task) else None
        if language:
            defaults["default_language"] = resolve_language(language, prompt.languages, "its language")
    except InputError as error:
        # Refusing the model would leave no way to set the right one with a flag.
        warn(f"a setting in the {hf.GENERATION_FILE} of {folder} is not used: {error}")
    return defaults


def _load_folder(folder: Path, config: Mapping[str, Any], spares: Sequence[Path]) -> Model:
    # Older checkpoints keep the decoding settings in config.json.
    generation = {**config, **_read_generation(folder)}
    with reading(folder):
        ConfigSection("config", config).only("activation_function", "gelu")
        encoder = {ours: config[key] for ours, key in _ENCODER_KEYS.items()}
        decoder = DecoderConfig(**{ours: config[key] for ours, key in _DECODER_KEYS.items()})
        tokenizer = _read_tokenizer(hf.find_tokenizer(folder, spares))
        weights = hf.read_weights(folder, _our_name)
        drop_tied_output(weights, "proj_out.weight")
        weights[MEL_FILTERS] = cached_mel_filters(int(encoder["num_mels"]))
        network = build_network(WhisperEncoder, encoder, decoder, weights)

        # An English-only model's tokenizer has the language tokens too, but the model never saw them.
        multilingual = generation.get("is_multilingual", decoder.vocab_size != _ENGLISH_ONLY_VOCAB_SIZE)
        codes = [token[2:-2] for token in tokenizer.special_ids if re.fullmatch(r"<\|[a-z]{2,3}\|>", token)]
        added = generation.get(_ADDED_LANGUAGES_KEY, {})
        codes = [code for code in codes if code not in added.values()] + list(added)
        prompt = WhisperPrompt(
            tokenizer,
            languages=codes if multilingual else ["en"],
            multilingual=multilingual,
            added=added,
            max_seconds=network.encoder.max_samples // SAMPLE_RATE,
        )
        prompt = WhisperPrompt(tokenizer, **prompt.settings() | _saved_defaults(prompt, folder, config))
        if tokenizer.token_id("<|notimestamps|>") >= decoder.vocab_size:
            raise InputError("the tokenizer is larger than the model's vocabulary. Use the model's own.")

        def token_list(key: str) -> list[int]:
            return [token for token in generation.get(key) or [] if 0 <= token < decoder.vocab_size]

        return Model(
            network,
            tokenizer,
            prompt,
            suppressed_tokens=token_list("suppress_tokens"),
            suppressed_first_tokens=token_list("begin_suppress_tokens"),
            extras={key: generation[key] for key in _CARRIED_KEYS if key in generation},
        )


# Writing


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
            f"{type(encoder).__name__}, {type(tokenizer).__name__} and {type(prompt).__name__}. "
            "A Canary model exports to nemo or transformers, and to onnx."
        )
    for name in (*CANARY_STYLE, "tied_output"):
        if (value := getattr(model.network.decoder.config, name)) != getattr(DecoderConfig, name):
            raise InputError(
                f"{target} cannot hold a Whisper decoder whose {name} is {value}. Keep it as a saved folder."
            )
    return encoder, tokenizer, prompt


def feature_config(encoder: WhisperEncoder) -> dict[str, Any]:
    """The content of preprocessor_config.json."""
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
        "feature_size": encoder.config.num_mels,
        "sampling_rate": SAMPLE_RATE,
        "chunk_length": encoder.max_samples // SAMPLE_RATE,
        "hop_length": HOP,
        "n_fft": FFT_SIZE,
    }


def _generation_config(model: Model, tokenizer: WhisperTokenizer, prompt: WhisperPrompt) -> dict[str, Any]:
    probe = prompt.language_probe
    config = {
        **{key: model.extras[key] for key in _CARRIED_KEYS if key in model.extras},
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
        if prompt.added:
            config[_ADDED_LANGUAGES_KEY] = prompt.added
            # A token that was taken over answers to its own name too.
            config["lang_to_id"] |= {f"<|{old}|>": probe.tokens[new] for new, old in prompt.added.items()}
        config["task_to_id"] = {"transcribe": transcribe, "translate": translate}
        # Without this, transformers leaves the task out of the prompt when it detects the language.
        config["forced_decoder_ids"] = [[1, None], [2, transcribe]]
        language, task = prompt.default_language, prompt.default_task
        if language or task:
            config |= {"language": language and f"<|{language}|>", "task": task or "transcribe"}
    return config


def _write_tokenizer(tokenizer: WhisperTokenizer, folder: Path) -> None:
    from whisper_normalizer.english import EnglishSpellingNormalizer

    (folder / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    # The other files repeat it, for converters and older releases that do not read it.
    tokenizers.Tokenizer.from_str(tokenizer.definition).model.save(str(folder))
    added = json.loads(tokenizer.definition)["added_tokens"]
    special = {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "<|endoftext|>"),
        "additional_special_tokens": [token["content"] for token in added if token["special"]],
    }
    write_json(folder / "added_tokens.json", {token["content"]: token["id"] for token in added})
    write_json(folder / "special_tokens_map.json", special)
    write_json(folder / "normalizer.json", EnglishSpellingNormalizer().mapping)
    config = {
        **special,
        "add_prefix_space": False,
        "added_tokens_decoder": {str(token.pop("id")): token for token in added},
        "clean_up_tokenization_spaces": False,
        "processor_class": "WhisperProcessor",
        "tokenizer_class": "WhisperTokenizer",
    }
    write_json(folder / "tokenizer_config.json", config)


def write_folder(model: Model, folder: Path) -> None:
    encoder, tokenizer, prompt = whisper_parts(model, "transformers")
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
        **{key: encoder.settings[ours] for ours, key in _ENCODER_KEYS.items()},
        **{key: getattr(decoder.config, ours) for ours, key in _DECODER_KEYS.items()},
        **token_ids,
    }
    write_json(folder / hf.CONFIG_FILE, config)
    write_json(folder / hf.GENERATION_FILE, token_ids | _generation_config(model, tokenizer, prompt))
    write_json(folder / "preprocessor_config.json", feature_config(encoder))
    _write_tokenizer(tokenizer, folder)
    weights = model.network.state_dict()
    del weights[MEL_FILTERS]
    write_tensors(folder / "model.safetensors", {_their_name(name): t for name, t in weights.items()})
