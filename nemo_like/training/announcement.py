"""What a run says before its first step: the data, the length, the rate and the devices."""

from lightning import Trainer

from nemo_like.logging import clock, counted, notice
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.module import SpeechModule
from nemo_like.training.run_folder import RunFolder


def announce(module: SpeechModule, data: SpeechDataModule, trainer: Trainer, folder: RunFolder) -> None:
    model = module.model
    if model.origin is None:
        vocabulary = model.network.decoder.config.vocab_size
        notice(f"A new model of {model.num_parameters:,} parameters and {vocabulary:,} tokens.")
    rows = f"{counted(len(data.train_rows), 'row')} ({clock(data.train_durations.sum())} of audio)"
    origin = f" held out by {data.held_out_by} ({folder.splits['val']})" if data.held_out_by else ""
    notice(
        f"Training on {'a stream' if data.is_sequential else rows}, "
        f"validating on {len(data.val_rows):,}{origin}."
    )
    if (test := data.corpora.held_out.get("test")) is not None:
        notice(
            f"Testing on {len(test.rows):,} more, held out by {test.held_out_by} ({folder.splits['test']})."
        )
    if len(sources := data.train_corpus.index.sources) > 1:
        shares = (f"{one.name} {share:.1%}" for one, share in zip(sources, data.source_shares, strict=True))
        notice(f"Shares of the rows drawn: {', '.join(shares)}.")
    if data.replay is not None:
        seconds = sum(example.seconds for example in data.replay.labels)
        notice(f"Replaying {counted(len(data.replay.labels), 'example')} ({clock(seconds)}) beside them.")
    if (trained := module.num_trained_parameters) != model.num_parameters:
        notice(f"Training {trained:,} parameters, {trained / model.num_parameters:.1%} of the model's.")
    window = f"with the {module.window} window, " if len(model.network.encoder.windows) > 1 else ""
    device = trainer.strategy.root_device
    devices = device if trainer.world_size == 1 else f"{trainer.world_size} {device.type} ranks"
    steps, seconds = counted(int(data.sampler.total_steps), "step"), data.sampler.size.batch_duration
    notice(
        f"{steps} of up to {seconds:g} s a batch, at a peak rate of {module.lr:g}, "
        f"{window}on {devices} in {trainer.precision}."
    )
