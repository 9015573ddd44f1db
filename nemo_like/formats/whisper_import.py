"""Reads a Whisper model from a transformers folder, without transformers."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from safetensors import SafetensorError
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import mel_filters
from nemo_like.errors import InputError
from nemo_like.files import cache_folder, read_json, read_text, staged_file
from nemo_like.formats import transformers_folder
from nemo_like.formats import whisper_names as names
from nemo_like.formats.sections import Section
from nemo_like.formats.transformers_folder import GENERATION_FILE
from nemo_like.formats.weights import build_network, drop_tied_output, read_tensors, reading, write_tensors
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.decoder import DecoderConfig
from nemo_like.nn.whisper_encoder import FFT_SIZE, WhisperEncoder
from nemo_like.text.languages import resolve_language
from nemo_like.text.prompt import PromptFormat, asks_translation
from nemo_like.text.whisper import WhisperPrompt, WhisperTokenizer

_ENGLISH_ONLY_VOCAB_SIZE = 51_864


def _cached_mel_filters(num_mels: int) -> Tensor:
    """The folder has none, and importing librosa to make them is a quarter of a short job."""
    path = cache_folder() / f"mel-filters-1-{num_mels}.safetensors"
    with suppress(InputError, KeyError):
        return read_tensors(path)["filters"].clone()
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
    path = transformers_folder.find_file(folder, GENERATION_FILE)
    return {} if path is None else read_json(path)


def _forced(config: Mapping[str, Any], prompt: WhisperPrompt) -> tuple[str | None, str | None]:
    """The language and task in `forced_decoder_ids`, which is how transformers used to save them."""
    assert prompt.language_probe is not None
    ids = [token for _, token in config.get("forced_decoder_ids") or ()]
    language = next((code for code, token in prompt.language_probe.tokens.items() if token in ids), None)
    return language, "translate" if prompt.tokenizer.token_id("<|translate|>") in ids else None


def _saved_request(
    generation: Mapping[str, Any], config: Mapping[str, Any], prompt: WhisperPrompt
) -> tuple[Any, Any]:
    if generation.get("language") or generation.get("task"):
        return generation.get("language"), generation.get("task")
    for settings in (generation, config):
        language, task = _forced(settings, prompt)
        # Every stock config.json forces English, and a generation config that was made from one repeats it.
        is_stock = language == "en" and (settings is config or settings.get("_from_model_config"))
        if (language or task) and not is_stock:
            return language, task
    return None, None


def obey_generation(prompt: PromptFormat, folder: Path, config: Mapping[str, Any]) -> None:
    """Makes the language and task that are saved in a folder, if any are, the prompt's defaults."""
    if not isinstance(prompt, WhisperPrompt) or not prompt.multilingual:
        return
    language, task = _saved_request(_read_generation(folder), config, prompt)
    if isinstance(language, list):  # One for each clip of some batch.
        language = language[0] if len(set(language)) == 1 else None
    try:
        if task:
            prompt.default_task = "translate" if asks_translation(task) else None
        if language:
            prompt.default_language = resolve_language(language, prompt.languages, "its language")
    except InputError as error:
        # Refusing the model would leave no way to set the right one with a flag.
        warn(f"a setting in the {GENERATION_FILE} of {folder} is not used: {error}")


def load_folder(folder: Path, config: dict[str, Any], spares: Sequence[Path]) -> Model:
    """`spares` may have the tokenizer, if the folder has none."""
    # Older checkpoints keep the decoding settings in config.json.
    generation = config | _read_generation(folder)
    with reading(folder):
        Section("config", config).only("activation_function", "gelu")
        encoder = {ours: config[key] for ours, key in names.ENCODER_KEYS.items()}
        decoder = DecoderConfig(**{ours: config[key] for ours, key in names.DECODER_KEYS.items()})
        tokenizer = _read_tokenizer(transformers_folder.require_tokenizer(folder, spares))
        weights = transformers_folder.read_weights(folder, names.our_name)
        drop_tied_output(weights, "proj_out.weight")
        weights[names.MEL_FILTERS] = _cached_mel_filters(int(encoder["num_mels"]))
        network = build_network(WhisperEncoder, encoder, decoder, weights)

        # An English-only model's tokenizer has the language tokens too, but the model never saw them.
        multilingual = generation.get("is_multilingual", decoder.vocab_size != _ENGLISH_ONLY_VOCAB_SIZE)
        codes = [token[2:-2] for token in tokenizer.special_ids if re.fullmatch(r"<\|[a-z]{2,3}\|>", token)]
        added = generation.get(names.ADDED_LANGUAGES_KEY, {})
        codes = [code for code in codes if code not in added.values()] + list(added)
        prompt = WhisperPrompt(
            tokenizer,
            languages=codes if multilingual else ["en"],
            multilingual=multilingual,
            added=added,
            max_seconds=network.encoder.max_samples // SAMPLE_RATE,
        )
        obey_generation(prompt, folder, config)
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
            extras={key: generation[key] for key in names.CARRIED_KEYS if key in generation},
        )
