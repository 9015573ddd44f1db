"""Training Whisper beside transformers: a step, and a whole run of one epoch."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import steps
from benchmarks.comparison import Comparison, Contender, Row, Setup, Turn, short_name

_NUM_VALIDATED = 8
_LABEL = """
import sys, nemo_like
nemo_like.SpeechDataModule(nemo_like.load(sys.argv[1], device="cpu"), sys.argv[2], style="as_written").setup()
"""


def our_step(model: str, data: str, num_clips: int, batch_file: str) -> Callable[[], Turn]:
    return steps.our_steps(model, data, num_clips, batch_file)


def transformers_step(model: str, batch_file: str) -> Callable[[], Turn]:
    """It is given its features ready-made."""
    import torch
    import transformers

    batch = steps.load_batch(batch_file)
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
    extractor = transformers.WhisperFeatureExtractor(feature_size=network.config.num_mel_bins)
    features = extractor(list(batch["audio"].numpy()), sampling_rate=steps.SAMPLE_RATE, return_tensors="pt")
    tokens = batch["prompted_transcript"]
    labels = tokens[:, 1:].masked_fill(~batch["is_target"], -100)

    def loss_of(rows: slice) -> torch.Tensor:
        inputs = features.input_features[rows]
        return network(inputs, decoder_input_ids=tokens[rows, :-1], labels=labels[rows], use_cache=False).loss

    take_turn = steps.peer_steps(network, batch, loss_of)
    take_turn()  # Its heap grows in the first whole step, as ours does.
    return take_turn


def our_epoch(model: str, corpus: str, work: str, is_plain: bool) -> Callable[[], Turn]:
    """The command, from its start to its exit, with nothing in the cache but the replay's labels."""
    lines = Path(corpus, "test.jsonl").read_text().splitlines()[:_NUM_VALIDATED]
    rows = [row | {"audio_filepath": f"{corpus}/{row['audio_filepath']}"} for row in map(json.loads, lines)]

    def take_turn() -> Turn:
        with tempfile.TemporaryDirectory(dir=work) as folder:
            Path(folder, "val.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            settings = [f"model.pretrained={model}", f"data.train={corpus}/train.jsonl", f"out={folder}/run"]
            settings += [f"data.val={folder}/val.jsonl", "trainer=cpu", "trainer.max_epochs=1"]
            environment = os.environ | {"NEMO_LIKE_CACHE": f"{folder}/cache"}
            if is_plain:
                settings.append("recipe=plain")
            else:
                subprocess.run(
                    [sys.executable, "-c", _LABEL, model, f"{folder}/val.jsonl"], env=environment, check=True
                )
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "nemo_like", "train", *settings],
                env=environment,
                stdin=subprocess.DEVNULL,
                check=True,
            )
            seconds = time.perf_counter() - started
            return Turn(
                seconds, amount=json.loads(Path(folder, "run/report.json").read_text())["num_train_rows"]
            )

    return take_turn


def _comparison(
    setup: Setup, model: str, label: str, data: Path, num_clips: int, target: float
) -> Comparison:
    name, shared = short_name(model), {"model": model, "batch_file": setup.work / "batch.pt"}
    contenders = {
        "step": Contender(our_step, shared | {"data": data, "num_clips": setup.scaled(num_clips)}),
        "transformers": Contender(transformers_step, shared),
    }
    rows = [Row(f"Training step, {label}, {name}", "step", ["transformers"], target)]
    if setup.speech is not None and label == "AN4" and setup.scale >= 1:
        # It takes minutes, and is itself the sum of many steps.
        arguments = {"model": model, "corpus": data.parent, "work": setup.work}
        for key, recipe, least in (("epoch", "`recipe=plain`", 5), ("default_epoch", "the default", 3)):
            contenders[key] = Contender(our_epoch, arguments | {"is_plain": key == "epoch"}, max_turns=1)
            rows.append(Row(f"Whole one-epoch run, {recipe}, {label}, {name}", key, ["transformers"], least))
    return Comparison(f"training/{label.lower()}/{name}", contenders, rows)


def comparisons(setup: Setup) -> list[Comparison]:
    if setup.speech is None:
        assert setup.data is not None
        corpora = [(setup.data_label, setup.data, 6, 3)]
    else:
        corpora = [
            ("AN4", setup.speech / "an4/train.jsonl", 12, 6),
            ("LibriSpeech", setup.speech / "librispeech/train.jsonl", 6, 3),
        ]
    return [_comparison(setup, model, *corpus) for corpus in corpora for model in setup.models]
