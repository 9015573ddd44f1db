"""canary_180m beside NeMo: decoding and a training step. Both load one archive of random weights."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import steps
from benchmarks.comparison import Comparison, Contender, Row, Setup, Turn

# About the rate of read English in Canary's vocabulary.
_TOKENS_PER_SECOND = 4
# The heap goes on growing for a few steps, and its page faults would be timed.
_NUM_WARMUPS = 3
_SPEC_AUGMENT = {"freq_masks": 2, "time_masks": 10, "time_width": 0.05}


def write_archive(archive: str, data: str) -> None:
    """The vocabulary is learnt from the text of `data`."""
    if Path(archive).exists():
        return
    import nemo_like
    from nemo_like.data.index import RowIndex
    from nemo_like.training.build_model import new_model
    from nemo_like.training.compose import Command

    settings = Command("model=canary_180m", {"data.train": data, "out": archive}).settings()
    model = new_model(settings.model, RowIndex.open("data.train", data, None), "en", seed=0)
    nemo_like.export(nemo_like.SpeechModel(**vars(model)), archive, to="nemo")


def _nemo_model(archive: str) -> Any:
    from nemo.collections.asr.models import ASRModel

    return ASRModel.restore_from(archive, map_location="cpu")


def _num_tokens(audio: Any) -> int:
    return math.ceil(_TOKENS_PER_SECOND * audio.shape[1] / steps.SAMPLE_RATE)


def our_decoding(archive: str, data: str, num_clips: int, batch_file: str) -> Callable[[], Turn]:
    import torch

    import nemo_like
    from nemo_like.decoding.search import search

    model = nemo_like.load(archive, device="cpu")
    steps.typical_batch(model, data, num_clips, batch_file)
    batch, network, tokenizer = steps.load_batch(batch_file), model.network, model.tokenizer
    network.decoder.output_bias.data[[tokenizer.eos_id, tokenizer.pad_id]] = -1e4
    prompts, count = batch["prompt"].tolist(), _num_tokens(batch["audio"])

    @torch.inference_mode()
    def decode() -> list[list[int]]:
        cross = network.encode(batch["audio"], batch["audio_lens"], "fit")
        limits = [count] * len(prompts)
        found = search(network.decoder, cross, prompts, eos_id=tokenizer.eos_id, max_new_tokens=limits)
        return [hypothesis.tokens for hypothesis in found]

    torch.save(torch.load(batch_file) | {"ours": torch.tensor(decode())}, batch_file)
    return lambda: Turn(note=f"{len(decode())} clips, {count} tokens each, fp32")


def nemo_decoding(archive: str, batch_file: str) -> Callable[[], Turn]:
    """Its greedy search, with none of the loading and text handling of its `transcribe`."""
    import torch
    from omegaconf import OmegaConf

    batch, model = steps.load_batch(batch_file), _nemo_model(archive).eval()
    model.change_decoding_strategy(OmegaConf.create({"strategy": "greedy"}))
    model.log_softmax.mlp.layer0.bias.data[[model.tokenizer.eos, model.tokenizer.pad]] = -1e4
    search, start = model.decoding.decoding.greedy_search, batch["prompt"].shape[1]
    search.max_seq_length, search.max_delta_len = start + _num_tokens(batch["audio"]), -1

    @torch.inference_mode()
    def take_turn() -> Turn:
        *_, encoded, mask = model(input_signal=batch["audio"], input_signal_length=batch["audio_lens"])
        is_same = search(batch["prompt"], encoded, mask)[0][:, start:] == batch["ours"]
        return Turn(note=f"the same tokens for {int(is_same.all(dim=1).sum())} of {len(is_same)}")

    take_turn()
    return take_turn


def our_step(archive: str, data: str, num_clips: int, batch_file: str) -> Callable[[], Turn]:
    return steps.our_steps(archive, data, num_clips, batch_file, _NUM_WARMUPS, spec_augment=_SPEC_AUGMENT)


def nemo_step(archive: str, batch_file: str) -> Callable[[], Turn]:
    """The passes of its `training_step`, without the decoding that it does for a training WER."""
    from nemo.collections.asr.modules import SpectrogramAugmentation

    batch, model = steps.load_batch(batch_file), _nemo_model(archive)
    model.spec_augmentation = SpectrogramAugmentation(freq_width=27, **_SPEC_AUGMENT)

    def loss_of(rows: slice) -> Any:
        tokens = batch["prompted_transcript"][rows]
        log_probs, *_ = model(
            input_signal=batch["audio"][rows],
            input_signal_length=batch["audio_lens"][rows],
            transcript=tokens[:, :-1],
            transcript_length=batch["prompted_transcript_lens"][rows] - 1,
        )
        return model.loss(log_probs=log_probs, labels=tokens[:, 1:], output_mask=batch["is_target"][rows])

    take_turn = steps.peer_steps(model, batch, loss_of)
    for _ in range(_NUM_WARMUPS - 1):
        take_turn()
    return take_turn


def comparisons(setup: Setup) -> list[Comparison]:
    if setup.nemo_python is None:
        return []
    data = setup.data if setup.speech is None else setup.speech / "librispeech/train.jsonl"
    label = setup.data_label if setup.speech is None else "LibriSpeech"
    archive = setup.work / f"canary_180m-{label.replace('/', '-')}.nemo"
    shared = {"archive": archive, "batch_file": setup.work / "batch.pt"}
    return [
        Comparison(
            f"canary/{name}/{label.lower()}",
            {
                "ours": Contender(ours, shared | {"data": data, "num_clips": setup.scaled(num_clips)}),
                "NeMo": Contender(theirs, shared, python=setup.nemo_python),
            },
            [Row(f"{work}, {label}, `canary_180m`", "ours", ["NeMo"], target)],
            before=Contender(write_archive, {"archive": archive, "data": data}),
        )
        for name, work, ours, theirs, num_clips, target in (
            ("decoding", "Decoding", our_decoding, nemo_decoding, 8, 2),
            ("step", "Training step", our_step, nemo_step, 6, 1),
        )
    ]
