"""Times a training step and greedy decoding beside transformers, on a machine that has only it and torch.

    python -m benchmarks.bare [--size small] [--clips 16] [--seconds 10] [--compile]

The weights are random and the audio is noise, so nothing is downloaded. transformers is given its features
ready-made, and always pads to 30 s. We train on the fitted window, and decode on the full one.
`--compile` needs Lightning too.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import transformers
from transformers.audio_utils import mel_filter_bank

from benchmarks.machine import processor_name
from nemo_like.decoding.cuda_graph import decoder_step
from nemo_like.decoding.search import search
from nemo_like.nn.cpu.quantize import inference_copy
from nemo_like.nn.decoder import Decoder, DecoderConfig
from nemo_like.nn.network import EncoderDecoder
from nemo_like.nn.whisper import FFT_SIZE, WhisperEncoder

# Width, heads and layers.
SIZES = {
    "toy": (32, 2, 1),
    "tiny": (384, 6, 4),
    "base": (512, 8, 6),
    "small": (768, 12, 12),
    "medium": (1024, 16, 24),
    "large": (1280, 20, 32),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_VOCABULARY, _NUM_MELS, _RATE, _PROMPT_LENGTH, _TOKENS_PER_SECOND, _NUM_WARMUPS = 51_865, 80, 16_000, 4, 4, 2

Work = Callable[[], Any]


def our_network(width: int, num_heads: int, num_layers: int) -> EncoderDecoder:
    sizes = {"width": width, "num_heads": num_heads, "num_layers": num_layers, "inner_width": 4 * width}
    encoder, decoder = (
        WhisperEncoder(num_mels=_NUM_MELS, **sizes),
        Decoder(DecoderConfig(_VOCABULARY, **sizes)),
    )
    filters = mel_filter_bank(FFT_SIZE // 2 + 1, _NUM_MELS, 0, _RATE / 2, _RATE, "slaney", "slaney")
    encoder.features.mel_filters.copy_(torch.from_numpy(filters).T)
    encoder.positions.normal_(std=0.02)
    decoder.initialize()
    return EncoderDecoder(encoder, decoder)


def their_network(width: int, num_heads: int, num_layers: int) -> Any:
    sizes = {"layers": num_layers, "attention_heads": num_heads, "ffn_dim": 4 * width}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(vocab_size=_VOCABULARY, d_model=width, **both)
    return transformers.WhisperForConditionalGeneration(config)


class Contest:
    """The same clips and tokens for both sides, whose work is given as (ours, theirs)."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.device, self.dtype = torch.device(arguments.device), DTYPES[arguments.precision]
        self.sizes, self.compiles = SIZES[arguments.size], arguments.compile
        audio = 0.1 * torch.randn(arguments.clips, round(arguments.seconds * _RATE))
        extracted = transformers.WhisperFeatureExtractor()(list(audio.numpy()), sampling_rate=_RATE)
        self.features = torch.as_tensor(extracted.convert_to_tensors("pt").input_features, device=self.device)
        self.audio = audio.to(self.device)
        self.audio_lens = torch.full((len(audio),), audio.shape[1], device=self.device)
        self.num_new = max(1, round(arguments.seconds * _TOKENS_PER_SECOND))
        self.tokens = torch.randint(50_000, (len(audio), _PROMPT_LENGTH + self.num_new), device=self.device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _stepper(self, network: torch.nn.Module, loss_of: Work) -> Work:
        optimizer = torch.optim.AdamW(network.train().to(self.device).parameters(), lr=1e-5, fused=True)

        def step() -> None:
            with self._autocast():
                loss = loss_of()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def training(self) -> tuple[Work, Work]:
        ours, theirs = our_network(*self.sizes), their_network(*self.sizes)
        inputs, labels, is_target = self.tokens[:, :-1], self.tokens[:, 1:].contiguous(), self.tokens >= 0
        if self.compiles:
            from nemo_like.training.parallelize import compile_layers

            compile_layers(ours, checkpointing=False)
            theirs.compile()

        def our_loss() -> torch.Tensor:
            return ours(self.audio, self.audio_lens, self.tokens, is_target, "fit") / labels.numel()

        def their_loss() -> torch.Tensor:
            return theirs(self.features, decoder_input_ids=inputs, labels=labels, use_cache=False).loss

        return self._stepper(ours, our_loss), self._stepper(theirs, their_loss)

    def decoding(self) -> tuple[Work, Work]:
        ours = inference_copy(our_network(*self.sizes).to(self.device), self.dtype)
        theirs = their_network(*self.sizes).eval().to(self.device, self.dtype)
        prompts, features, step = self.tokens[:, :_PROMPT_LENGTH], self.features.to(self.dtype), None
        options: dict[str, Any] = {"min_new_tokens": self.num_new, "max_new_tokens": self.num_new}
        if self.compiles:
            step = torch.compile(decoder_step, dynamic=True)
            options["cache_implementation"] = "static"  # With it, transformers compiles its step on CUDA.

        @torch.no_grad()
        def our_search() -> None:
            with self._autocast():
                cross, limits = (
                    ours.encode(self.audio, self.audio_lens, "full"),
                    [self.num_new] * len(prompts),
                )
                # No token is the end, so each clip gets as many as it is allowed.
                found = search(
                    ours.decoder,
                    cross,
                    prompts.tolist(),
                    eos_id=-1,
                    max_new_tokens=limits,
                    compiled_step=step,
                )
            assert [len(hypothesis.tokens) for hypothesis in found] == limits

        def their_search() -> None:
            # Whisper's own `generate` wants the token names of a real checkpoint, and then calls this one.
            found = transformers.GenerationMixin.generate(
                theirs, features, decoder_input_ids=prompts, **options
            )
            assert found.shape[1] >= self.tokens.shape[1]

        return our_search, their_search

    def seconds(self, work: Work) -> float:
        started = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - started

    def compare(self, pair: tuple[Work, Work], repeats: int) -> str:
        turns = [[self.seconds(work) for work in pair] for _ in range(_NUM_WARMUPS + repeats)][_NUM_WARMUPS:]
        ours, theirs = map(median, zip(*turns, strict=True))
        ratios = [their / our for our, their in turns]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return f"{ours:.3f} s beside {theirs:.3f} s: {theirs / ours:.2f}x ({spread})"


def main() -> None:
    has_cuda = torch.cuda.is_available()
    has_bf16 = has_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", choices=SIZES, default="small" if has_cuda else "tiny")
    parser.add_argument("--clips", type=int, default=16 if has_cuda else 2)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--device", default="cuda" if has_cuda else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.clips, arguments.repeats) < 1 or not 0.1 <= arguments.seconds <= 30:
        parser.error("--clips and --repeats must be 1 or more, and --seconds from 0.1 to 30")

    torch.manual_seed(0)
    contest = Contest(arguments)
    if contest.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
        print(torch.cuda.get_device_name(contest.device))
    else:
        print(f"{processor_name()}, threads: {torch.get_num_threads()}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(", ".join(f"{name} {value}" for name, value in vars(arguments).items()))
    print("Training step:", contest.compare(contest.training(), arguments.repeats), flush=True)
    print(f"Decoding {contest.num_new} tokens:", contest.compare(contest.decoding(), arguments.repeats))


if __name__ == "__main__":
    main()
