"""Gives a clip's text as its tokens are generated, and never text that must be taken back."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from nemo_like.audio.chunking import Window
from nemo_like.data.cuts import Row
from nemo_like.data.sources import Data
from nemo_like.devices import free_memory, is_out_of_memory
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.inference.decode import Searcher
from nemo_like.inference.encode import decoding, encode, languages_of
from nemo_like.inference.hypothesis import Draft, num_firm_tokens
from nemo_like.inference.inputs import clip_of, input_rows, is_standard_input, piped_clip
from nemo_like.inference.options import (
    DecodeOptions,
    context_slots,
    requested_slots,
    require_window,
    take_options,
)
from nemo_like.inference.outputs import name_in
from nemo_like.inference.prepare import prepare, ready_model
from nemo_like.inference.results import Passage, continued, has_whole_opening, opening_words, passage_of
from nemo_like.inference.statistics import Statistics
from nemo_like.inference.transcribe import Clip, Reading
from nemo_like.logging import clock, warn
from nemo_like.model import Model
from nemo_like.text.merging import SEAM_WORDS
from nemo_like.text.prompt import Slots
from nemo_like.text.segments import Word
from nemo_like.text.tokenizer import IncrementalDecoder

_OUT_OF_MEMORY = "memory ran out, so its text ends here. Use a smaller model or --precision, or more memory."


class TextStream(Iterator[str]):
    """An iterator of pieces. `language`, `truncated` and `looped` tell of the text so far."""

    def __init__(self, model: Model, clip: Clip, options: DecodeOptions) -> None:
        if options.beam != 1 or options.timestamps:
            raise InputError("Live text is greedy and has no times. Leave out the beam and the timestamps.")
        model = prepare(model, options.precision, options.compile)
        self._model, self._where, self._options = model, clip.where, options
        self._searcher = Searcher(model, options, Statistics())
        require_window(model, options)
        context = context_slots(model, options)
        try:
            self._reading = Reading(model, clip, options, context)
        except InputError as error:
            raise InputError(f"{clip.where}: {error}", error.kind) from None
        self._pieces, self._has_begun = self._all_pieces(), False
        # The last window, and its words that a seam may still drop.
        self._previous: Passage | None = None
        self._held: list[Word] = []
        self.truncated = self.looped = False

    @property
    def language(self) -> str | None:
        return self._reading.language_before()

    def __next__(self) -> str:
        piece = ""
        # For each piece anew, so that the caller's own code runs with its gradients and precision.
        with decoding(self._model, self._options.precision):
            while not piece:
                piece = next(self._pieces) if self._has_begun else next(self._pieces).lstrip()
        self._has_begun = True
        return piece

    def _all_pieces(self) -> Iterator[str]:
        try:
            for window in self._reading.windows():
                yield from self._window_pieces(window)
        except InputError as error:
            raise InputError(f"{self._where}: {error}", error.kind) from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            yield "".join(word.word for word in self._held)
            if self._reading.warning:
                warn(f"{self._where}: {self._reading.warning}")
            return
        # Only here, past the handler, has the traceback let go of the attempt's tensors.
        free_memory()
        raise InputError(f"{self._where}: {_OUT_OF_MEMORY}")

    def _window_pieces(self, window: Window) -> Iterator[str]:
        [encoded] = encode(self._model, [window.samples], self._options.window)
        guess = None if self.language else languages_of(self._model, [encoded])[0]
        pieces = self._special_pieces if self._options.keep_special_tokens else self._plain_pieces
        draft: Draft | None
        for draft in self._reading.drafts(self._searcher, window, encoded, guess):
            while draft is not None:
                draft = yield from pieces(draft)

    def _finished(self, draft: Draft, tokens: list[int]) -> tuple[Draft, Draft | None]:
        """The draft with its text, and the rest of its window if the text did not get that far."""
        has_ended = tokens[-1] == self._model.tokenizer.eos_id
        draft = self._searcher.finished(draft, tokens[: len(tokens) - has_ended], not has_ended)
        gaps = self._searcher.gaps(draft)
        head, rest = self._searcher.divide(draft, gaps)
        # Text that was shown cannot make room for words before its end.
        if gaps.skipped is not None and self._searcher.around_skip(draft, gaps.skipped):
            self.truncated, (start, end) = True, map(clock, head.window.span)
            warn(
                f"{self._where}: the text of {start} to {end} skips speech. "
                "Without streaming, it is tried again."
            )
        return head, rest

    def _special_pieces(self, draft: Draft) -> Generator[str, None, Draft | None]:
        decoder, tokens = IncrementalDecoder(self._model.tokenizer, keep_special_tokens=True), []
        yield decoder.push(self._model.prompt.encode(draft.slots))
        for token in self._searcher.tokens(draft):
            tokens.append(token)
            yield decoder.push(token)
        yield decoder.flush()
        draft, rest = self._finished(draft, tokens)
        self._flag(draft)
        return rest

    def _settled(self, passage: Passage, num_held: int) -> tuple[str, list[Word]]:
        """The text from the held words up to the passage's last `num_held`, and those."""
        kept, words = continued(self._held, self._previous, passage)
        num_free = max(len(words) - num_held, 0)
        return "".join(word.word for word in [*kept, *words[:num_free]]), words[num_free:]

    def _plain_pieces(self, draft: Draft) -> Generator[str, None, Draft | None]:
        window, decoder, tokens = draft.window, IncrementalDecoder(self._model.tokenizer), []
        so_far, num_given = Passage(window.span, draft.slots["source_lang"], ""), 0
        num_firm = num_firm_tokens(self._searcher.token_limit(draft))
        for token in self._searcher.tokens(draft):
            tokens.append(token)
            if len(tokens) > num_firm:
                continue
            so_far = dataclasses.replace(so_far, text=so_far.text + decoder.push(token))
            if window.overlaps_previous and not so_far.opening:
                if not has_whole_opening(so_far.text):
                    continue
                opening = opening_words(self._model, dataclasses.replace(draft, tokens=tokens))
                so_far = dataclasses.replace(so_far, opening=opening)
            # One more than a seam can drop, since the last word may still grow.
            text, _ = self._settled(so_far, SEAM_WORDS + 1 if window.overlaps_next else 0)
            yield text[num_given:]
            num_given = max(num_given, len(text))
        draft, rest = self._finished(draft, tokens)
        passage = passage_of(self._searcher, draft)
        text, self._held = self._settled(passage, len(passage.closing))
        self._previous = passage
        yield text[num_given:]
        self._flag(draft)
        return rest

    def _flag(self, draft: Draft) -> None:
        looped = draft.looped or (not draft.written and any(self._searcher.better_parts([draft])))
        self.truncated, self.looped = self.truncated or draft.truncated, self.looped or looped
        if looped or draft.truncated:
            start, end = map(clock, draft.window.span)
            fault = (
                "loops. Without streaming, it is tried again" if looped else "stops before the speech does"
            )
            warn(f"{self._where}: the text of {start} to {end} {fault}.")


def _row_pieces(model: Model, row: Row, options: DecodeOptions, overrides: Slots) -> Iterator[str]:
    if row.cut is None or row.problem:
        raise InputError(f"{row.where}: {row.problem}", row.problem_kind)
    yield from TextStream(model, clip_of(row, options, overrides), options)


def stream_inputs(
    model: PathLike,
    inputs: Sequence[Data],
    *,
    device: str,
    language: str | None,
    target_language: str | None,
    **settings: Any,
) -> Iterator[tuple[str | None, Iterator[str]]]:
    """Each row's name, unless it is the only one, and its pieces, which raise InputError if it fails."""
    options, is_live = take_options(settings), len(inputs) == 1 and is_standard_input(inputs[0])
    with input_rows([] if is_live else inputs, with_text=False) as rows:
        loaded = ready_model(model, device)
        overrides = requested_slots(loaded, language, target_language, settings)
        require_window(loaded, options)
        context_slots(loaded, options)
        if is_live:
            yield None, TextStream(loaded, piped_clip(options, overrides), options)
        for row in rows:
            yield name_in(row.fields) if len(rows) > 1 else None, _row_pieces(loaded, row, options, overrides)
