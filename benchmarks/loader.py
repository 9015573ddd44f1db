"""The loader alone beside Lhotse's: an epoch of padded audio, in one process. Ours also makes the tokens."""

import pickle
from collections.abc import Callable
from pathlib import Path

from benchmarks.comparison import Comparison, Contender, Row, Setup, Turn
from benchmarks.steps import SAMPLE_RATE

_BATCH_SECONDS = 60


def ours(model: str, data: str, cuts_file: str) -> Callable[[], Turn]:
    import nemo_like

    loaded = nemo_like.load(model, device="cpu")
    module = nemo_like.SpeechDataModule(
        loaded,
        data,
        replay=None,
        style="as_written",
        join_share=0,
        batch_duration=_BATCH_SECONDS,
        num_workers=0,
    )
    module.setup()
    Path(cuts_file).write_bytes(
        pickle.dumps([module.train_corpus[row].cut for row in module.train_rows.tolist()])
    )
    loader = module.train_dataloader()

    def take_turn() -> Turn:
        seconds = sum(int(batch.audio_lens.sum()) for batch in loader) / SAMPLE_RATE
        return Turn(note=f"{seconds:,.0f} s of audio")

    take_turn()
    return take_turn


def lhotse(cuts_file: str) -> Callable[[], Turn]:
    """Its cuts are already in memory, where ours are made from the index as they are needed."""
    from lhotse import CutSet
    from lhotse.dataset import AudioSamples, DynamicBucketingSampler

    found = pickle.loads(Path(cuts_file).read_bytes())
    cuts = CutSet.from_cuts(
        cut if cut.sampling_rate == SAMPLE_RATE else cut.resample(SAMPLE_RATE) for cut in found
    )
    sampler = DynamicBucketingSampler(
        cuts, max_duration=_BATCH_SECONDS, num_buckets=min(10, max(2, len(cuts) // 2)), shuffle=True
    )
    read = AudioSamples()
    read(next(iter(sampler)))

    def take_turn() -> Turn:
        seconds = sum(int(read(batch)[1].sum()) for batch in sampler) / SAMPLE_RATE
        return Turn(note=f"{seconds:,.0f} s")

    return take_turn


def comparisons(setup: Setup) -> list[Comparison]:
    label, data = (
        (setup.data_label, setup.data) if setup.speech is None else ("AN4", setup.speech / "an4/train.jsonl")
    )
    shared = {"cuts_file": setup.work / "cuts.pickle"}
    contenders = {
        "ours": Contender(ours, shared | {"model": setup.models[0], "data": data}),
        "Lhotse": Contender(lhotse, shared),
    }
    return [
        Comparison(
            f"loader/{label.lower()}", contenders, [Row(f"Loader alone, {label}", "ours", ["Lhotse"], 1)]
        )
    ]
