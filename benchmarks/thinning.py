"""Says how far thinning a window's silence, and int8, move Whisper's predictions from those of plain fp32.

    python -m benchmarks.thinning MANIFEST... [--model openai/whisper-tiny] [--clips 10]

It takes so many evenly spaced clips of each manifest. They must be at most 30 s long.
"""

import argparse
from collections import defaultdict

import torch

import nemo_like
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.decoding.filters import suppress
from nemo_like.decoding.search import search
from nemo_like.inference.encode import STRIDES, cross_cache, decoding, encode, encode_thinned
from nemo_like.inference.language import likeliest_languages
from nemo_like.inference.prepare import prepare

# Where a text loops, the rest says nothing new.
_MAX_TOKENS = 70
_PATHS = {
    "half the silence": ("fp32", STRIDES["full"]),
    "a quarter": ("fp32", STRIDES["sampled"]),
    "int8 alone": ("int8", 1),
    "int8 and half": ("int8", STRIDES["full"]),
}


def log_probs(model, encoded, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    decoder = model.network.decoder
    hidden = decoder(torch.tensor([prompt + tokens]), cross_cache(model, encoded))
    return decoder.logits(hidden[0, len(prompt) - 1 :]).log_softmax(dim=-1)


def divergences(models: dict, audio) -> dict[str, list[float]]:
    """For each path, the Kullback-Leibler divergence at each token of fp32's greedy text."""
    plain = models["fp32"]
    encoded = encode(plain, [audio], "full")
    [language] = (
        likeliest_languages(plain, cross_cache(plain, encoded)) if plain.prompt.language_probe else ["en"]
    )
    prompt = plain.prompt.encode(plain.prompt.resolve({"source_lang": language}))
    [found] = search(
        plain.network.decoder,
        cross_cache(plain, encoded),
        [prompt],
        eos_id=plain.tokenizer.eos_id,
        max_new_tokens=[_MAX_TOKENS],
        filters=[suppress(plain.suppressed_tokens, plain.device)],
    )
    exact, gaps = log_probs(plain, encoded, prompt, found.tokens), {}
    for name, (precision, stride) in _PATHS.items():
        model = models[precision]
        ours = log_probs(model, encode_thinned(model, [audio], stride), prompt, found.tokens)
        gaps[name] = (exact.exp() * (exact - ours)).sum(dim=-1).tolist()
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--clips", type=int, default=10)
    arguments = parser.parse_args()
    keep_freed_memory()
    model = nemo_like.load(arguments.model, device="cpu")
    models, gaps = {name: prepare(model, name) for name in ("fp32", "int8")}, defaultdict(list)
    with decoding(model, "fp32"):
        for manifest in arguments.manifests:
            rows = read_rows(manifest, with_text=False)
            for row in rows[:: max(len(rows) // arguments.clips, 1)][: arguments.clips]:
                for name, own in divergences(models, load_audio(row.cut)).items():
                    gaps[name] += own
    print(f"{arguments.model}, thousandths of a nat for each token")
    for name, own in gaps.items():
        print(
            f"{name}: mean {1e3 * sum(own) / len(own):.3f}, most {1e3 * max(own):.1f}, of {len(own)} tokens"
        )


if __name__ == "__main__":
    main()
