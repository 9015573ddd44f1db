"""The `data.*` settings, which are also the keywords of `SpeechDataModule`."""

from dataclasses import dataclass
from typing import Any

from nemo_like.schema import Section, setting


@dataclass
class DataSettings(Section):
    """What a run trains and is scored on, and how its rows become batches."""

    prefix = "data."

    # The sources.
    train: Any = setting(
        None,
        "The speech to learn from: a [source](data.md), or a list of them to [mix](mixing.md). "
        "A source is a path, or `{path, name, weight, pipeline, language, ...}`.",
        null="required, unless `data.text` is set",
        is_path=True,
        on_resume="kept",
    )
    val: Any = setting(
        None,
        "The speech that picks the best model, in the same forms as `data.train`.",
        null="about 5% of `data.train` is held out, 500 rows at most",
        is_path=True,
        on_resume="kept",
    )
    test: Any = setting(
        None,
        "Speech that is scored once at the end, for the starting and the best model. "
        "It takes the same forms.",
        is_path=True,
        on_resume="kept",
    )
    test_share: float = setting(
        0.0,
        "The share of `data.train` that is [held out as a test set](training.md#a-test-set), in place of "
        "`data.test`.",
        at_least=0,
        at_most=0.5,
    )
    text: str | None = setting(
        None,
        "A file of terms, sentences or running text, which is [spoken and trained on](no-transcripts.md).",
        is_path=True,
        on_resume="kept",
    )
    voices: list[str] = setting(
        [],
        "The voices that speak `data.text`. The last is kept for the test. With none, they are chosen by "
        "language.",
        on_resume="kept",
    )
    synthesizer: str = setting(
        "piper", "What speaks `data.text`: `piper`, or one that you registered.", on_resume="kept"
    )
    language: str | None = setting(
        None,
        "The language of rows that name none. Whisper detects it from 12 of them, and needs two thirds "
        "to agree.",
        null="the language saved with the model, or else detected",
    )
    codec: str | None = setting(
        None,
        "The codec that decodes rows of `audio_tokens`.",
        is_path=True,
        on_resume="kept",
    )

    # Keeping what the starting model knew.
    replay: Any = setting(
        "auto",
        "General speech that is mixed into training, so that the model [keeps what it knew](keeping.md). "
        "`auto` is the speech that comes with the package, and `none` turns replay off. Your own is a "
        "source or a list, whose weights and pipelines do not apply.",
        is_path=True,
        on_resume="kept",
    )
    replay_ratio: float | None = setting(
        None,
        "The seconds of replay for each second of a batch. Memory and time grow with it.",
        null="1 for your own replay; for `auto`, 1 up to 10 minutes of recordings, falling to 0.4 at 15; "
        "0.8 with `data.text` alone",
        at_least=0.01,
    )
    general: Any = setting(
        None,
        "General speech of your own, which is only scored.",
        null="5% of your own replay, if you give any",
        is_path=True,
        on_resume="kept",
    )
    style: str = setting(
        "auto",
        "The case and punctuation to train on: your text's (`as_written`), the starting model's (`model`), "
        "or the model's only where the text has none (`auto`).",
        choices=("auto", "as_written", "model"),
    )
    join_share: float = setting(
        0.33, "The share of batches whose clips are laid end to end.", at_least=0, at_most=1
    )

    # Batches and epochs.
    batch_duration: Any = setting(
        None,
        "The seconds in one batch on one device, padding included, before augmentation. "
        "`auto` measures what a GPU can hold.",
        null="12 average clips and at least 30, [split if a GPU cannot hold that](memory.md)",
        choices=("auto",),
        at_least=0.1,
    )
    batch_tokens: int | None = setting(
        None,
        "The most tokens in one batch, padding included, before augmentation.",
        null="50 for each second of `data.batch_duration`",
        at_least=1,
    )
    temperature: float = setting(
        1.0,
        "Sources with no weights are drawn by their rows to the power `1 / temperature`. "
        "At 1 every row is read once an epoch, and higher values even out the sources.",
        at_least=0.1,
    )
    tokens_per_epoch: int | None = setting(
        None,
        "An epoch ends at the batch that brings its target tokens, over all ranks, to this number.",
        null="an epoch is one pass over the rows",
        at_least=1,
    )
    shuffle_buffer: int | None = setting(
        None,
        "About how many rows are shuffled together.",
        null="65,536, or 1,000 with a sequential source",
        at_least=1,
    )

    # The rows that training leaves out.
    screen: bool = setting(
        True,
        "Leaves out the training rows that `check` calls errors, and those whose audio is in `data.test` "
        "or the general speech.",
    )
    min_duration: float | None = setting(None, "Leaves out training rows of fewer seconds.", at_least=0)
    max_duration: float | None = setting(None, "Leaves out training rows of more seconds.", at_least=0)
    min_tokens_per_second: float | None = setting(
        None, "Leaves out training rows with less text for their length.", at_least=0
    )
    max_tokens_per_second: float | None = setting(
        None, "Leaves out training rows with more text for their length.", at_least=0
    )

    # Augmentation.
    speed_change: float | None = setting(
        None,
        "Speeds up or slows down each training clip by up to this share, unless its text has times.",
        null="0, or 0.15 for a model that is trained from scratch",
        at_least=0,
        at_most=0.5,
    )
    gain_db: float = setting(
        0.0, "Makes each training clip louder or quieter by up to this many decibels.", at_least=0, at_most=40
    )
    noise: str | None = setting(
        None,
        "A folder of noise, which is mixed into training clips at 5 to 25 dB below them.",
        is_path=True,
        on_resume="kept",
    )
    noise_share: float = setting(0.5, "The share of clips that get `data.noise`.", at_least=0, at_most=1)
    reverb_share: float = setting(
        0.0,
        "The share of clips that get a synthetic room, which dies away in 0.15 to 0.8 s.",
        at_least=0,
        at_most=1,
    )
    telephone_share: float = setting(
        0.0, "The share of clips that are cut to 300 to 3,400 Hz and eight-bit mu-law.", at_least=0, at_most=1
    )
    token_splitting: float = setting(
        0.0,
        "The chance that a token is spelt with two smaller ones, and each of those again.",
        at_least=0,
        at_most=1,
    )

    # Loading.
    num_workers: int | None = setting(
        None,
        "The processes that read audio. They last for the run, and do not change its result.",
        null="0 on a CPU, or else up to 4",
        at_least=0,
        on_resume="free",
    )
    pin_memory: bool | None = setting(
        None,
        "Pins the batches, so that they are copied to a GPU without waiting.",
        null="true on a GPU",
        on_resume="free",
    )
    prefetch_factor: int = setting(
        2, "The batches that each worker keeps ready.", at_least=1, on_resume="free"
    )
    profile: bool = setting(
        False,
        "Ends the run with the time spent on read, decode, resample, augment, tokenise and collate, "
        "and how long the trainer waited.",
        on_resume="free",
    )
    probe_memory: bool | None = setting(
        None,
        "Tries the largest batches and a validation before the first step, to [fit the card](memory.md).",
        null="true on a GPU",
        on_resume="free",
    )
