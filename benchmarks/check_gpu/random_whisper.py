"""Writes a Whisper of any size whose weights are random, and which still behaves as a trained one does.

With plain random weights, a text is one token repeated up to the limit, whatever the audio. Nothing could be
labelled, decoding would spend its time on retries, and a broken encoder would change no text. So a few of
the features are a clock that no layer writes to. By it, each token attends to its own quarter of a second,
and the text ends after `NUM_TOKENS`. Which words come depends on the audio there and on the words before.
"""

import itertools
import json
import string
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
from torch import nn

from nemo_like.audio.samples import mel_filters
from nemo_like.formats.whisper_hf import write_folder
from nemo_like.model import Model
from nemo_like.nn.attention import sinusoids
from nemo_like.nn.decoder import Decoder, DecoderConfig
from nemo_like.nn.network import EncoderDecoder
from nemo_like.nn.whisper import FFT_SIZE, WhisperEncoder
from nemo_like.text.whisper import WhisperPrompt, WhisperTokenizer

# Four tokens a second, as in read speech, for a clip of up to 9 s.
NUM_TOKENS, _FRAMES_PER_TOKEN = 36, 12.5
_PROMPT_LENGTH, _NUM_MELS, _NUM_TIMES = 4, 128, 1_501
_CONTROLS = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
# The clock is the first features: so many for the time, and then one that says when to end.
_TIME = 32
_CLOCK = _TIME + 1
# The standard deviation of the words' logits, in nats.
_LOGIT_SPREAD = 4.0


class Shape(NamedTuple):
    """The sizes of a Whisper."""

    width: int
    num_heads: int
    encoder_layers: int
    decoder_layers: int
    vocab_size: int


def write_random_whisper(folder: Path, shape: Shape, language: str, texts: Iterable[str]) -> None:
    """In transformers' layout and fp16, as released models are. The tokenizer is learnt from `texts`."""
    torch.manual_seed(0)
    tokenizer, words = _tokenizer(texts, language, shape.vocab_size)
    sizes = {"width": shape.width, "num_heads": shape.num_heads, "inner_width": 4 * shape.width}
    with torch.device("meta"):
        encoder = WhisperEncoder(num_mels=_NUM_MELS, num_layers=shape.encoder_layers, **sizes)
        decoder = Decoder(DecoderConfig(shape.vocab_size, num_layers=shape.decoder_layers, **sizes))
    network = EncoderDecoder(encoder, decoder).half().to_empty(device="cpu").requires_grad_(False)
    _randomize(network, words)
    _set_clock(network, tokenizer.eos_id)
    last_layers = range(shape.decoder_layers // 2, shape.decoder_layers)
    model = Model(
        network,
        tokenizer,
        WhisperPrompt(tokenizer, languages=[language]),
        suppressed_first_tokens=[tokenizer.eos_id],
        extras={"alignment_heads": [[layer, 0] for layer in last_layers[:10]]},
    )
    folder.mkdir()
    write_folder(model, folder)


def _tokenizer(texts: Iterable[str], language: str, vocab_size: int) -> tuple[WhisperTokenizer, slice]:
    """Pieces that spell `texts`, then made-up words, then the special tokens. Also gives the words' ids."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer, bpe.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    options = {"vocab_size": 800, "initial_alphabet": byte_level.alphabet(), "show_progress": False}
    bpe.train_from_iterator([f" {text}" for text in texts], tokenizers.trainers.BpeTrainer(**options))
    specials = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", language, *_CONTROLS)]
    words = slice(bpe.get_vocab_size(), vocab_size - len(specials) - _NUM_TIMES)
    # A byte-level BPE spells a space as Ġ.
    spelt = ("Ġq" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    definition = json.loads(bpe.to_str())
    definition["model"]["vocab"] |= zip(spelt, range(words.start, words.stop), strict=False)
    bpe = tokenizers.Tokenizer.from_str(json.dumps(definition))
    bpe.add_special_tokens(specials)
    bpe.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(_NUM_TIMES)])
    return WhisperTokenizer(bpe.to_str()), words


def _randomize(network: EncoderDecoder, words: slice) -> None:
    """Keeps every feature near a size of one, at any width and depth."""
    encoder, decoder = network.encoder, network.decoder
    for name, module in network.named_modules():
        if isinstance(module, nn.LayerNorm):
            module.reset_parameters()
        elif isinstance(module, nn.Linear | nn.Conv1d):
            gain = 2.0 if isinstance(module, nn.Conv1d) else 1.0
            if name.endswith((".out", ".down")):
                gain = len(network.get_submodule(name.partition(".")[0]).layers) ** -0.5
            module.weight.copy_(torch.randn(module.weight.shape) * gain * module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                module.bias.zero_()
            if name.endswith((".out", ".down", ".conv2")):
                module.weight[:_CLOCK] = 0.0
    encoder.features.mel_filters.copy_(mel_filters(_NUM_MELS, FFT_SIZE))
    encoder.positions.zero_()
    decoder.positions.copy_(0.5 * torch.randn(decoder.positions.shape))
    # Only the made-up words are large enough to be written, so a text can be read back as its tokens.
    decoder.embedding.copy_(0.15 * torch.randn(decoder.embedding.shape))
    decoder.embedding[words] *= 0.5 / 0.15
    # With mixed signs, a tied output layer does not favour the token that was just read.
    signs = torch.randn(decoder.config.width).sign()
    decoder.norm.weight.copy_(signs * _LOGIT_SPREAD / 0.5 * (len(signs) - _CLOCK) ** -0.5)


def _set_clock(network: EncoderDecoder, eos_id: int) -> None:
    encoder, decoder = network.encoder, network.decoder
    encoder.positions[:, :_TIME] = sinusoids(torch.arange(len(encoder.positions)), _TIME)
    # The prompt's last position chooses the first token.
    num_written = torch.arange(len(decoder.positions)) - (_PROMPT_LENGTH - 1)
    decoder.positions[:, :_TIME] = sinusoids((num_written + 0.5) * _FRAMES_PER_TOKEN, _TIME)
    decoder.positions[:, _TIME] = torch.where(num_written < NUM_TOKENS, -2.0, 2.0)
    decoder.embedding[:, :_CLOCK] = 0.0
    decoder.embedding[eos_id, _TIME], decoder.norm.weight[_TIME] = 1.0, 20.0
    head_width = decoder.config.width // decoder.config.num_heads
    # In each head, the first features of a query and a key are the times, which match where they are equal.
    times = torch.eye(_TIME, decoder.config.width) * (1.5 * head_width**0.5) ** 0.5
    for layer in decoder.layers:
        for projection in (layer.cross_attention.query, layer.cross_attention.key):
            projection.weight.unflatten(0, (-1, head_width))[:, :_TIME] = times
