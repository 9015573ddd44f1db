"""Shows a row as training sees it: its prompt and tokens, and its sound after augmentation."""

import codecs
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from markupsafe import Markup

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.augment import AUGMENTATION_SETTINGS, Augmentation
from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import Row, slots_of, with_slots
from nemo_like.data.loading import load_audio
from nemo_like.data.packing import into_windows
from nemo_like.data.screening import screen
from nemo_like.errors import InputError, first_line, require_choice
from nemo_like.files import read_text
from nemo_like.logging import counted
from nemo_like.markup import join, note, tag
from nemo_like.model import Model
from nemo_like.text.tokenizer import Tokenizer
from nemo_like.viewer.media import MediaCache, draw_spectrogram
from nemo_like.viewer.render import action, problem

# Training changes nothing unless it is asked to, which would leave nothing to hear.
EXAMPLE_AUGMENTATION = Augmentation(
    DataSettings(speed_change=0.1, gain_db=6, reverb_share=0.5, telephone_share=0.25)
)
_NUM_WINDOWS_SHOWN = 3


def training_tokens(model: Model, row: Row, *, is_timed: bool, detected: str | None) -> Markup:
    """The prompt and target of the row's first windows. `detected` is the language that the model chose."""
    assert row.cut is not None
    parts = []
    if slots_of(row.cut)["source_lang"] is None and detected is not None:
        row = with_slots(row, {"source_lang": detected})
        parts.append(note(f"The row names no language. This is with {detected}, which the model chose."))
    windows = _windows_of(model, row, is_timed)
    for number, window in enumerate(windows[:_NUM_WINDOWS_SHOWN], start=1):
        if len(windows) > 1 and window.cut is not None:
            parts.append(tag("h4", f"Window {number}, {window.cut.duration:.1f} s"))
        parts.append(_window_tokens(model, window))
    return join(parts, note("More windows follow.") if len(windows) > _NUM_WINDOWS_SHOWN else None)


def _windows_of(model: Model, row: Row, is_timed: bool) -> list[Row]:
    return list(itertools.islice(into_windows([row], model.max_seconds, is_timed), _NUM_WINDOWS_SHOWN + 1))


def _window_tokens(model: Model, window: Row) -> Markup:
    try:
        if window.cut is None:
            raise InputError(window.problem)
        tokens = screen(window.cut, model, for_training=True)
    except InputError as error:
        return problem(f"Training would leave this out: {error}")
    target = tokens.prompted_transcript[len(tokens.prompt) :]
    return join(_chips("prompt", model.tokenizer, tokens.prompt), _chips("target", model.tokenizer, target))


def _chips(kind: str, tokenizer: Tokenizer, ids: Sequence[int]) -> Markup:
    chips = (
        tag(
            "span.token" + ".special" * is_special,
            tag("bdi", text.replace(" ", "␣")),
            tag("small", " ".join(map(str, part))),
        )
        for text, part, is_special in _token_texts(tokenizer, ids)
    )
    return join(note(f"{kind.capitalize()}: {counted(len(ids), 'token')}"), tag(f"div.tokens.{kind}", chips))


def _token_texts(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[tuple[str, list[int], bool]]:
    """Text, the ids that spell it, and whether it is a special token. One character can take several."""
    utf8, text = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
    waiting: list[int] = []
    for end, token in enumerate(ids, start=1):
        content = tokenizer.bytes_of(token, keep_special=True)
        text, waiting = text + utf8.decode(content, final=end == len(ids)), [*waiting, token]
        if not utf8.getstate()[0]:
            yield text, waiting, content != tokenizer.bytes_of(token, keep_special=False)
            text, waiting = "", []


def augmented_sound(
    model: Model, row: Row, augmentation: Augmentation, media: MediaCache, *, is_timed: bool
) -> Markup:
    """The first window after a new random draw of the augmentation."""
    cut = _windows_of(model, row, is_timed)[0].cut
    if cut is None or cut.duration > model.max_seconds:
        return note("Training would not use this clip.")
    most = model.network.encoder.max_samples
    samples = augmentation.apply(load_audio(cut), np.random.default_rng(), most, keep_times=is_timed)
    changed = augmentation.changed
    settings = " ".join(f"data.{name}={value}" for name, value in changed.items()) or "no augmentation"
    return join(
        note("An example, with " if augmentation is EXAMPLE_AUGMENTATION else "With ", settings),
        tag("audio.augmented", src=media.sound(samples[None], SAMPLE_RATE), controls=""),
        draw_spectrogram(samples, SAMPLE_RATE, media),
        action("Augment again", "augment"),
    )


def choose_augmentation(given: Mapping[str, Any] | None, models: Sequence[Path]) -> Augmentation:
    """The one asked for, or else that of the last run among `models` that had one, or else an example."""
    for settings in [given] if given else map(_settings_of_run, reversed(models)):
        values: dict[str, Any] = {}
        for name, value in settings.items():
            require_choice(
                "An augmentation setting", name := name.removeprefix("data."), AUGMENTATION_SETTINGS
            )
            try:
                values[name] = value if name == "noise" else float(value)
            except (TypeError, ValueError):
                raise InputError(f"The augmentation {name} cannot be {value!r}. Give a number.") from None
        if (augmentation := Augmentation(DataSettings(**values))) or given:
            return augmentation
    return EXAMPLE_AUGMENTATION


def _settings_of_run(folder: Path) -> dict[str, Any]:
    if not (path := folder / "config.yaml").is_file():
        return {}
    try:
        settings = yaml.safe_load(read_text(path))["data"]
        return {name: settings[name] for name in AUGMENTATION_SETTINGS if settings.get(name) is not None}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Restore it, or give --augment.") from None
