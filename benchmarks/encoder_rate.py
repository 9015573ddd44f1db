"""Says how near Whisper's encoder comes to this machine's matrix products, and where a job's time goes.

    python -m benchmarks.encoder_rate DATA [--model openai/whisper-tiny] [--precision auto]

It uses one thread and counts processor time, so its rates are those of one core.
"""

import argparse
import time
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F

import nemo_like
from benchmarks.machine import processor_name
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.devices import has_bf16
from nemo_like.inference import decode, transcribe
from nemo_like.inference.encode import decoding, encode
from nemo_like.inference.prepare import prepare
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.cpu import quantize
from nemo_like.nn.cpu.attention import Int8CrossCache
from nemo_like.nn.decoder import Decoder


def least_seconds(work, repeats: int = 5) -> float:
    def once() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return min(once() for _ in range(repeats))


def product_rates(size: int = 1536) -> dict[str, float]:
    """Operations a second, for square matrices and nothing but the kernel."""
    square = torch.randn(size, size)
    products = {"fp32": partial(torch.mm, square, square)}
    if has_bf16():
        products["bf16"] = partial(torch.mm, square.bfloat16(), square.bfloat16())
    if quantize.weight_limit():
        rows = torch.randint(256, (size, size), dtype=torch.uint8)
        products["int8"] = partial(quantize.Int8Linear([square], None).multiply, rows)
    return {name: 2 * size**3 / least_seconds(product) for name, product in products.items()}


def report_encoder(model, rates: dict[str, float]) -> None:
    # It fills the window, so that no position is left out.
    config, silence = model.network.encoder.config, torch.zeros(model.network.encoder.max_samples).numpy()
    positions, width = config.max_positions, config.width
    linear = config.num_layers * 2 * positions * width * (4 * width + 2 * config.inner_width)
    attention = config.num_layers * 4 * positions**2 * width
    for precision, rate in rates.items():
        with decoding(prepared := prepare(model, precision), precision):
            seconds = least_seconds(partial(encode, prepared, [silence], "full"))
        attention_rate = rates.get("bf16", rates["fp32"]) if precision == "int8" else rate
        ideal = linear / rate + attention / attention_rate
        print(
            f"{precision}: products run at {rate / 1e9:.0f} billion operations a second. A window takes "
            f"{1e3 * seconds:.0f} ms, and its layers' products alone would take {1e3 * ideal:.0f}: "
            f"{ideal / seconds:.0%} of the rate."
        )


def report_job(model, data: str, precision: str) -> None:
    seconds, open_stages = Counter(), ["reading, and all else"]

    def count(owner, name: str, stage: str, only_in: str | None = None) -> None:
        function = getattr(owner, name)

        def timed(*arguments, **keywords):
            if only_in not in (None, open_stages[-1]):
                return function(*arguments, **keywords)
            open_stages.append(stage)
            started = time.process_time()
            result = function(*arguments, **keywords)
            elapsed = time.process_time() - started
            seconds[open_stages.pop()] += elapsed
            seconds[open_stages[-1]] -= elapsed
            return result

        setattr(owner, name, timed)

    count(transcribe, "encode", "encoder, the rest")
    count(F, "scaled_dot_product_attention", "encoder, attention", only_in="encoder, the rest")
    count(quantize, "attend_by_heads", "encoder, attention")
    count(type(model.network.encoder.features), "forward", "features")
    count(decode, "cross_cache", "projecting the audio's keys and values")
    count(decode, "search", "decoder, the rest")
    count(CrossCache, "attend", "decoder, cross-attention")
    count(Int8CrossCache, "attend", "decoder, cross-attention")
    for kind in (Decoder, *Decoder.__subclasses__()):
        count(kind, "logits", "decoder, vocabulary")
    total = least_seconds(partial(nemo_like.transcribe, model, data, precision=precision, quiet=True), 1)
    seconds[open_stages[0]] += total
    print(f"{total:.1f} s in all")
    for stage, own in seconds.most_common():
        print(f"{own / total:5.0%}  {stage}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    model = nemo_like.load(arguments.model, device="cpu")
    print(f"{processor_name()}, {arguments.model}")
    report_encoder(model, product_rates())
    report_job(model, arguments.data, arguments.precision)


if __name__ == "__main__":
    main()
