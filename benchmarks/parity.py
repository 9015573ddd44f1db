"""Compares features, logits and greedy transcripts with transformers', in fp32, on every clip of a manifest.

python benchmarks/parity.py MANIFEST [--model openai/whisper-tiny]

The clips must be English and at most 30 s long. Exits 1 if anything differs.
"""

import argparse
import sys

import torch
import transformers

import nemo_like
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows

TOLERANCE = 1e-4


def relative_gap(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours - theirs).abs().max() / theirs.abs().max())


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("--model", default="openai/whisper-tiny")
    arguments = parser.parse_args()
    keep_freed_memory()
    transformers.logging.set_verbosity_error()

    clips = [load_audio(row.cut) for row in read_rows(arguments.manifest, with_text=False)]
    ours = nemo_like.load(arguments.model, device="cpu")
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(
        arguments.model, dtype=torch.float32
    )
    processor = transformers.WhisperProcessor.from_pretrained(arguments.model)
    prompt = ours.prompt.encode(ours.prompt.resolve({"source_lang": "en"}))
    batched = [
        transcript.text for transcript in ours.transcribe(clips, 16_000, language="en", precision="fp32")
    ]

    feature_gap = logit_gap = 0.0
    num_equal = num_differ_alone = 0
    for index, (clip, text) in enumerate(zip(clips, batched, strict=True)):
        features = processor(clip, sampling_rate=16_000, return_tensors="pt").input_features
        expected = processor.decode(
            theirs.generate(features, language="en")[0], skip_special_tokens=True
        ).strip()
        num_equal += text == expected
        if text != expected:
            print(f"clip {index + 1}:\n  ours:   {text}\n  theirs: {expected}")
        audio, lengths = collate([clip], 0.0, torch.float32)
        feature_gap = max(
            feature_gap, relative_gap(ours.network.encoder.extract(audio, lengths, "full")[0], features)
        )
        if index % 10 == 0:
            num_differ_alone += text != ours.transcribe(clip, 16_000, language="en", precision="fp32").text
            tokens, decoder = torch.tensor([prompt + ours.tokenizer.encode(text)]), ours.network.decoder
            logits = decoder.logits(decoder(tokens, ours.network.encode(audio, lengths, "full")))
            logit_gap = max(
                logit_gap, relative_gap(logits, theirs(features, decoder_input_ids=tokens).logits)
            )

    print(f"{arguments.model} beside transformers {transformers.__version__}, {len(clips)} clips")
    print(f"largest relative gap: features {feature_gap:.1e}, logits (every 10th clip) {logit_gap:.1e}")
    print(f"same text as transformers: {num_equal}; other text alone (every 10th clip): {num_differ_alone}")
    return int(max(feature_gap, logit_gap) > TOLERANCE or num_equal < len(clips) or num_differ_alone > 0)


if __name__ == "__main__":
    sys.exit(main())
