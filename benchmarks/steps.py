"""What the training comparisons share: the batch, our step through Lightning, and a peer's update.

Our contender starts first, and leaves the batch in a file for the peer, whose environment may lack ours.
"""

import itertools
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.comparison import Turn

SAMPLE_RATE = 16_000


def typical_batch(model: Any, data: str, num_clips: int, path: str) -> Callable[[], Any]:
    """Of an epoch's batches, the one whose clips are nearest the mean length. Returns what reads it."""
    import torch

    import nemo_like
    from nemo_like.data.sampler import GlobalBatchSize, padded_seconds
    from nemo_like.training.trainer import default_precision

    module = nemo_like.SpeechDataModule(model, data, replay=None, style="as_written")
    module.setup()
    durations = module.train_durations
    seconds = (num_clips + 0.5) * padded_seconds(durations, model.network.encoder, "fit").mean()
    stream = module.make_sampler("fit", GlobalBatchSize(1, 1, seconds)).batches
    batches = (stream[index] for index in range(min(stream.batches_per_pass, 1_000)))
    rows = min(batches, key=lambda rows: abs(durations[rows].mean() - durations.mean()))
    cuts = [module.train_corpus[int(module.train_rows[row])].cut for row in rows]
    dataset = nemo_like.PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)
    tensors = {name: value for name, value in vars(dataset[cuts]).items() if isinstance(value, torch.Tensor)}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(tensors | {"precision": default_precision(torch.device("cpu"))}, path)
    return lambda: dataset[cuts]


def our_steps(
    source: str, data: str, num_clips: int, batch_file: str, num_warmups: int = 2, **settings: Any
) -> Callable[[], Turn]:
    """A turn is a whole step: reading the audio, features, SpecAugment, both passes and the update."""
    import lightning
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    import nemo_like
    from nemo_like.cli.allocator import keep_freed_memory
    from nemo_like.training.trainer import default_precision

    keep_freed_memory()
    done: queue.SimpleQueue[int] = queue.SimpleQueue()
    go, precision = threading.Semaphore(0), default_precision(torch.device("cpu"))

    def pause(trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if module.last_step.loss is None:
            raise RuntimeError("The step did not change the weights.")
        done.put(len(batch.audio))
        go.acquire()

    def fit() -> None:
        # Loaded here: had the main thread a team of OpenMP threads too, this one's would sleep after each
        # operation, which it does not in a real run.
        model = nemo_like.load(source, device="cpu")
        read = typical_batch(model, data, num_clips, batch_file)
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision=precision,
            max_steps=10_000,
            gradient_clip_val=1.0,
            limit_val_batches=0,
            callbacks=[LambdaCallback(on_train_batch_end=pause)],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        module = nemo_like.SpeechModule(model, lr=1e-5, warmup_steps=0, window="fit", **settings)
        trainer.fit(module, (read() for _ in itertools.count()))

    def take_turn() -> Turn:
        go.release()
        num_clips = done.get()
        return Turn(amount=num_clips, note=f"{num_clips} clips, {'bf16' if 'bf16' in precision else 'fp32'}")

    # Lightning keeps the loop to itself, so it runs in a thread, whose failure must end the process.
    threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(1))
    threading.Thread(target=fit, daemon=True).start()
    done.get()
    for _ in range(num_warmups - 1):
        take_turn()
    return take_turn


def load_batch(path: str) -> dict[str, Any]:
    """For a peer, which gets the same allocator as we do."""
    import torch

    from nemo_like.cli.allocator import keep_freed_memory

    keep_freed_memory()
    batch = torch.load(path)
    ends, starts = batch["prompted_transcript_lens"][:, None], batch["prompt_lens"][:, None]
    place = torch.arange(1, batch["prompted_transcript"].shape[1])
    return batch | {"is_target": (place >= starts) & (place < ends)}


def peer_steps(model: Any, batch: dict[str, Any], loss_of: Callable[[slice], Any]) -> Callable[[], Turn]:
    """A bare loop with our optimiser and clipping. `loss_of` takes the rows; one is enough to warm up."""
    import torch

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def take_turn(rows: slice = slice(None)) -> Turn:
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in batch["precision"]):
            loss = loss_of(rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return Turn(amount=len(batch["audio"]))

    take_turn(slice(1))
    return take_turn
