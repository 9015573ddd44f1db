"""The most that a card holds in each stage of `train`, for the large models' shapes, counted without a card.

python benchmarks/card_memory.py [CASE ...]

Each case is a real run with the default protections, on the card of `pretend_card.py`. That card is as large
as the case's limit, so a run that needs more fails. Like a T4, it has no bf16.
"""

import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import bitsandbytes  # noqa: F401 (it must not see the card, whose driver it would call)
import numpy as np
import torch
from pretend_card import PretendCard, is_hollow, make_hollow

import nemo_like
from nemo_like.data.index import portable_line
from nemo_like.data.sources import iter_rows
from nemo_like.decoding import cuda_graph
from nemo_like.formats import native, weights
from nemo_like.formats.load import load_model
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.hypothesis import Gaps
from nemo_like.model import Model
from nemo_like.nn import loss
from nemo_like.nn.decoder import Decoder
from nemo_like.nn.network import EncoderDecoder
from nemo_like.training import checkpoint

DEMO = Path(__file__).parents[1] / "examples" / "demo"
LARGE = {"width": 1280, "num_heads": 20, "inner_width": 5120, "num_layers": 32}
ENCODER = LARGE | {"num_mels": 128}
LARGE_V3, TURBO = LARGE | {"vocab_size": 51_866}, LARGE | {"vocab_size": 51_866, "num_layers": 4}
# The decoder's sizes, the card's gigabytes, and the settings.
CASES = {
    "large-v3-lora": (LARGE_V3, 8, ["recipe=lora"]),
    "turbo-8bit": (TURBO, 14, ["optim=adamw8bit"]),
}
# Memory does not grow with the steps, or with the speech that is labelled.
SHORT = ["trainer.max_steps=2", "teacher.max_hours=0.04"]
ON_CARD = ["trainer.accelerator=cuda", "data.num_workers=0", "data.pin_memory=false"]
# What the hollow model writes for every clip.
TEXT = "We gave her two pills for the pain, and she went home."
MIN_HOLLOW_FILE = 10**8


def hollow_model(like: str, encoder: dict[str, int], decoder: dict[str, int]) -> Model:
    """`like` with other sizes."""
    model = load_model(like)
    with torch.device("meta"):
        network = EncoderDecoder(
            type(model.network.encoder)(**model.network.encoder.settings | encoder),
            Decoder(replace(model.network.decoder.config, **decoder)),
        )
    tensors = {name: _zeros(tensor.shape, "float32") for name, tensor in network.state_dict().items()}
    network.load_state_dict(tensors, assign=True)
    return replace(model, network=network)


def _zeros(shape: Sequence[int], dtype: str) -> torch.Tensor:
    return make_hollow(torch.from_numpy(np.zeros(shape, dtype)))


@contextmanager
def stand_ins(model: Model) -> Iterator[None]:
    """Replaces what needs the weights' content: their files, and the choice of each token."""
    save, load, logits = weights.save_file, weights.load_file, cuda_graph.StaticStepper.logits
    torch_save = torch.save
    script = [*model.tokenizer.encode(TEXT, "en")[:16], model.tokenizer.eos_id]

    def save_shapes(tensors: dict[str, torch.Tensor], path: Path, **options: Any) -> None:
        if sum(tensor.nbytes for tensor in tensors.values() if is_hollow(tensor)) < MIN_HOLLOW_FILE:
            return save(tensors, path, **options)
        shapes = {name: (t.shape, str(t.dtype).removeprefix("torch.")) for name, t in tensors.items()}
        path.write_text(json.dumps({"hollow": shapes}))

    def load_shapes(path: Path, **options: Any) -> dict[str, torch.Tensor]:
        if not (content := path.read_bytes()).startswith(b'{"hollow"'):
            return load(path, **options)
        # The card counts what an operation makes.
        return {name: _zeros(*entry).clone() for name, entry in json.loads(content)["hollow"].items()}

    def save_unless_checkpoint(content: Any, *arguments: Any) -> None:
        if not (isinstance(content, dict) and "state_dict" in content):
            torch_save(content, *arguments)

    def run_once(replayer: Any, function: Any) -> Any:
        """A replay of a CUDA graph allocates nothing."""
        replayer.output = getattr(replayer, "output", None) or function()
        return replayer.output

    def scripted(stepper: Any, *arguments: Any) -> tuple[torch.Tensor, Any]:
        own, queries = logits(stepper, *arguments)
        stepper.tokens_left = getattr(stepper, "tokens_left", None) or list(script)
        chosen = torch.zeros(own.shape, device=own.device)
        chosen[:, stepper.tokens_left.pop(0)] = 20.0
        return chosen, queries

    replaced = [
        (weights, "save_file", save_shapes),
        (weights, "load_file", load_shapes),
        (native, "overwrite_tensors", lambda _, tensors: sum(1 for _ in tensors)),
        (torch, "save", save_unless_checkpoint),
        (checkpoint, "is_finite", lambda _: True),
        (cuda_graph._Replayer, "__call__", run_once),
        (cuda_graph.StaticStepper, "logits", scripted),
        (WindowDecoder, "find_gaps", lambda *_: Gaps()),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in replaced:
            stack.enter_context(patch.object(owner, name, stand_in))
        yield


def count(model: Model, gigabytes: float, settings: Sequence[str]) -> dict[str, float]:
    """The peak of each stage in GB, and as `host` that of the weights and their copies on the host."""
    opened = {torch.ops.nemo_like.loss_and_gradients.default: loss._loss_and_gradients._init_fn}
    with tempfile.TemporaryDirectory() as name, stand_ins(model), ExitStack() as stack:
        (folder := Path(name, "model")).mkdir()
        native.write_folder(model, folder)
        stack.enter_context(patch.dict("os.environ", NEMO_LIKE_CACHE=f"{name}/cache"))
        card = stack.enter_context(PretendCard(gigabytes * 1e9, has_bf16=False, opened=opened))
        report = nemo_like.train(ON_CARD, SHORT, settings, f"model.pretrained={folder}", out=f"{name}/run")
        return report["peak_memory_gb"] | {"host": card.host.peak / 1e9}


def demo_data(folder: Path) -> list[str]:
    """A quarter of the demo's training clips, which are restyled too, and its test clips in two halves."""
    train, test = ([*iter_rows(DEMO / f"{name}.jsonl", with_text=True)] for name in ("train", "test"))
    parts = {"train": train[::4], "val": test[:18], "test": test[18:]}
    for name, rows in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{portable_line(row)}\n" for row in rows), "utf-8")
    return ["data.style=model", *(f"data.{name}={folder / name}.jsonl" for name in parts)]


def main(*names: str) -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        data = demo_data(Path(folder))
        for name in names or CASES:
            decoder, gigabytes, settings = CASES[name]
            model = hollow_model("openai/whisper-tiny", ENCODER, decoder)
            rows[name] = {"card": gigabytes} | count(model, gigabytes, [*data, *settings])
    columns = next(iter(rows.values()))
    print(f"\n{'GB':16}" + "".join(f"{column:>12}" for column in columns))
    for name, row in rows.items():
        print(f"{name:16}" + "".join(f"{row[column]:12.1f}" for column in columns))


if __name__ == "__main__":
    main(*sys.argv[1:])
