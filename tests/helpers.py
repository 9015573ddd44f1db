"""Tiny random Whisper models made by transformers, and small files to feed them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers

import nemo_like
from nemo_like.nn.cpu.quantize import weight_limit

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "examples" / "demo"
SHIPPED = ROOT / "nemo_like" / "replay"
RATE = 16_000
# What the `taught` model writes for its four sounds.
OLD_TEXTS = ("yes", "no", "go on", "up")

needs_int8 = pytest.mark.skipif(weight_limit() is None, reason="needs an x86 processor with AVX2")


def write_tokenizer(folder, languages, text_vocab=256):
    """Single bytes, then Whisper's special tokens in Whisper's order."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"filler{index}" for index in range(text_vocab - len(pieces))]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    tasks = ["translate", "transcribe", "startoflm", "startofprev", "nocaptions", "notimestamps"]
    bpe.add_special_tokens([f"<|{name}|>" for name in ("endoftext", "startoftranscript", *languages, *tasks)])
    bpe.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(4)])
    bpe.save(str(folder / "tokenizer.json"))
    return bpe


def make_whisper(
    folder, *, languages=("en", "de", "ja", "hi"), multilingual=True, text_vocab=256, shard="1GB", **sizes
):
    """Saves a random model in `folder`, and returns it as transformers has it."""
    folder.mkdir(parents=True, exist_ok=True)
    bpe = write_tokenizer(folder, languages, text_vocab)
    eos, start = bpe.token_to_id("<|endoftext|>"), bpe.token_to_id("<|startoftranscript|>")
    ids = {"bos_token_id": eos, "eos_token_id": eos, "pad_token_id": eos, "decoder_start_token_id": start}
    defaults = {
        "vocab_size": bpe.get_vocab_size(),
        "d_model": 32,
        "max_target_positions": 48,
        "init_std": 0.2,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    }
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**defaults | ids | sizes))
    with torch.no_grad():
        # Biases start at zero and norms at one, which would hide a weight loaded into the wrong place.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size=shard)
    generation = {
        **ids,
        "is_multilingual": multilingual,
        "suppress_tokens": [bpe.token_to_id("/"), bpe.token_to_id("#"), start],
        "begin_suppress_tokens": [eos],
        "alignment_heads": [[1, 0]],
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return model.eval()


def sound(seconds, seed=0, rate=RATE):
    """A gliding tone that is different for each seed, in faint noise."""
    generator = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    tone = np.sin(
        2 * np.pi * generator.uniform(200, 2000) * time + 40 * np.sin(generator.uniform(1, 9) * time)
    )
    return (0.3 * tone + 0.01 * generator.standard_normal(len(time))).astype(np.float32)


def write_wav(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype="FLOAT")
    return path


def write_rows(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_metrics(folder):
    """Without the columns that measure the machine."""
    measured = ("audio_seconds_per_second", "tokens_per_second", "data_wait_seconds", "peak_memory_gb")
    with (folder / "metrics.csv").open() as file:
        return [
            {name: cell for name, cell in row.items() if name not in measured} for row in csv.DictReader(file)
        ]


def make_rows(folder, count, texts=("yes", "no", "go on", "1/2"), seconds=0.4):
    """Each text has a sound of its own, so a tiny model can learn them."""
    rows = []
    for index in range(count):
        kind = index % len(texts)
        write_wav(folder / f"{index}.wav", sound(seconds + 0.03 * (index % 7), seed=kind))
        rows.append({"audio_filepath": f"{index}.wav", "text": texts[kind], "lang": "en"})
    return rows


def held_out_manifest(folder, count=8):
    """The sounds of `make_rows` at other lengths, so that it shares no audio with those."""
    return write_rows(folder / "held/test.jsonl", make_rows(folder / "held", count, seconds=0.41))


def read_data(*arguments, **settings):
    data = nemo_like.SpeechDataModule(*arguments, **settings)
    data.setup()
    return data


def plain_data(*arguments, **settings):
    """A data module whose batches are the rows as they are."""
    return read_data(*arguments, replay=None, style="as_written", join_share=0, **settings)


def assert_close(ours, theirs, tolerance=1e-4):
    """To `tolerance` of the values' scale."""
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def same_weights(first, second):
    ours, theirs = first.network.state_dict(), second.network.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


SMALL_CANARY = [
    "model=canary_tiny",
    *(
        f"model.{side}.{size}"
        for side in ("encoder", "decoder")
        for size in ("width=32", "inner_width=64", "num_layers=1")
    ),
    "model.encoder.subsampling_channels=8",
    "model.decoder.max_positions=128",
]
# The test sounds differ only in pitch, which speed changes and masked bands would hide.
PLAIN_TRAINING = ["data.speed_change=0", "model.spec_augment.freq_masks=0", "trainer.precision=32"]
