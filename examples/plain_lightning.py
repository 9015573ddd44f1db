"""The demo's fine-tune with a plain Lightning Trainer, for when you want to own the loop.

python examples/plain_lightning.py --epochs 2
"""

import argparse
from pathlib import Path

import lightning

import nemo_like

DEMO = Path(__file__).parent / "demo"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--train", default=DEMO / "train.jsonl")
    parser.add_argument("--test", default=DEMO / "test.jsonl")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    arguments = parser.parse_args()

    model = nemo_like.load(arguments.model)
    before = nemo_like.evaluate(model, arguments.test)["wer"]

    trainer = lightning.Trainer(
        max_epochs=arguments.epochs, gradient_clip_val=1.0, devices=1, default_root_dir=arguments.out
    )
    trainer.fit(nemo_like.SpeechModule(model), nemo_like.SpeechDataModule(model, train=arguments.train))
    model.save(arguments.out / "model")

    after = nemo_like.evaluate(arguments.out / "model", arguments.test)["wer"]
    print(f"Test WER: {before:.2f}% before, {after:.2f}% after")


if __name__ == "__main__":
    main()
