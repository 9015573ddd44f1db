"""Very small networks of both families, and padded inputs for them and their attention."""

import torch
from hypothesis import strategies as st

from nemo_like.nn.attention import length_mask
from nemo_like.nn.decoder import CANARY_STYLE, Decoder, DecoderConfig
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.nn.network import EncoderDecoder
from nemo_like.nn.whisper import WhisperEncoder

FAMILIES = ["whisper", "canary"]
LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=3)
MASKS = st.sampled_from(["none", "allowed", "added"])


def make_network(family, num_layers=1):
    torch.manual_seed(0)
    sizes = {"width": 16, "num_heads": 2, "inner_width": 24, "num_layers": num_layers}
    if family == "whisper":
        encoder, style = WhisperEncoder(num_mels=10, **sizes), {}
    else:
        still = {"dropout": 0.0, "attention_dropout": 0.0}
        encoder = FastConformer(num_mels=10, output_width=16, subsampling_channels=6, **sizes, **still)
        style = CANARY_STYLE
    network = EncoderDecoder(
        encoder, Decoder(DecoderConfig(vocab_size=40, **sizes | style | {"num_layers": 1}))
    )
    network.decoder.initialize()
    for name, buffer in encoder.named_buffers():
        if "batch_norm" not in name:
            buffer.uniform_()
    return network.train()


def make_batch(num_rows, num_samples, num_tokens):
    audio_lens = num_samples - 1_300 * torch.arange(num_rows)
    audio = torch.randn(num_rows, num_samples) * length_mask(audio_lens, num_samples)
    is_target = length_mask(num_tokens - torch.arange(num_rows) % 2, num_tokens)
    return audio, audio_lens, torch.randint(40, is_target.shape), is_target


def attention_inputs(lengths, num_queries, kind):
    torch.manual_seed(0)
    size = max(lengths)
    allowed = length_mask(torch.tensor(lengths), size)[:, None, None]
    added = torch.randn(allowed.shape).masked_fill(~allowed, -torch.inf)
    heads = [torch.randn(len(lengths), 2, time, 8) for time in (num_queries, size, size)]
    return heads, {"none": None, "allowed": allowed, "added": added}[kind]


def outcome(network, loss):
    network.zero_grad()
    loss.backward()
    return loss, {name: p.grad for name, p in network.named_parameters()}, dict(network.named_buffers())
