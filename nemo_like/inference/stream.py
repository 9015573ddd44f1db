"""Live text: gives a clip's text as its tokens are generated, and never text that must be taken back.

It reads and decodes as `transcribe` does, but greedily and one window at a time. Where `transcribe` would
replace a text with that of another try, a stream can only warn. A call's text comes a window at a time, since
the channels are put in order by the times of their words.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nemo_like.audio.chunking import Window
from nemo_like.data.cuts import Row
from nemo_like.data.sources import Data
from nemo_like.devices import free_memory, is_out_of_memory
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import decoding, encode
from nemo_like.inference.hypothesis import WindowHypothesis, num_firm_tokens
from nemo_like.inference.inputs import Clip, clip_of, input_rows, is_standard_input, piped_clip
from nemo_like.inference.options import DecodeOptions, requested_slots, take_options
from nemo_like.inference.outputs import name_in
from nemo_like.inference.prepare import prepare, ready_model
from nemo_like.inference.reader import OpenClip, key_of
from nemo_like.inference.results import WindowResult, merge_overlap
from nemo_like.inference.timestamps import has_whole_opening, opening_words, window_result
from nemo_like.inference.transcribe import BatchDecoder
from nemo_like.logging import clock, warn
from nemo_like.model import Model
from nemo_like.text.segments import SEAM_WORDS, Word
from nemo_like.text.tokenizer import IncrementalDecoder

_OUT_OF_MEMORY = "memory ran out, so its text ends here. Use a smaller model or --precision, or more memory."

# Yields pieces of text, and returns the rest of the window if the text did not get that far.
_Pieces = Generator[str, None, WindowHypothesis | None]


def streaming_decoder(model: Model, options: DecodeOptions) -> WindowDecoder:
    """The decoder that a `TextStream` takes. One can serve many streams."""
    if options.beam != 1 or options.timestamps:
        raise InputError("Live text is greedy and has no times. Leave out the beam and the timestamps.")
    return WindowDecoder(prepare(model, options.precision, options.compile), options)


class TextStream(Iterator[str]):
    """An iterator of the pieces of a clip's text. `language`, `truncated` and `looped` tell of it so far."""

    def __init__(self, decoder: WindowDecoder, clip: Clip) -> None:
        self._decoder, self._model, self._where = decoder, decoder.model, clip.where
        try:
            self._opened = OpenClip(decoder, clip)
        except InputError as error:
            raise InputError(f"{clip.where}: {error}", error.kind) from None
        self._pieces, self._has_begun = self._clip_pieces(), False
        # The last window, and those of its words that merging with the next one may still drop.
        self._previous: WindowResult | None = None
        self._held: list[Word] = []
        self.truncated = self.looped = False

    @property
    def language(self) -> str | None:
        return self._opened.language

    @property
    def warning(self) -> str | None:
        """What is wrong with the file, such as that it is cut off."""
        return self._opened.warning

    def __next__(self) -> str:
        piece = ""
        # Entered for each piece anew, so that the caller's own code runs with its gradients and precision.
        with decoding(self._model, self._decoder.options.precision):
            while not piece:
                piece = next(self._pieces) if self._has_begun else next(self._pieces).lstrip()
        self._has_begun = True
        return piece

    def _clip_pieces(self) -> Iterator[str]:
        try:
            yield from self._channel_pieces() if self._opened.look_for_channels() else self._mix_pieces()
        except InputError as error:
            raise InputError(f"{self._where}: {error}", error.kind) from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            if self._opened.warning:
                warn(f"{self._where}: {self._opened.warning}")
            return
        # Only here, past the handler, has the traceback let go of the attempt's tensors.
        free_memory()
        raise InputError(f"{self._where}: {_OUT_OF_MEMORY}")

    def _channel_pieces(self) -> Iterator[str]:
        opened, batches = self._opened, BatchDecoder(self._decoder)
        for read in opened.windows():
            if not (decoded := batches.decode([read])):
                raise InputError(_OUT_OF_MEMORY)
            opened.results[key_of(read)] = results = decoded[0]
            self.looped |= any(result.looped for result in results)
            if any(result.truncated for result in results):
                self.truncated = True
                self._warn(read[1], "stops before the speech does")
            yield opened.new_text()
        yield opened.new_text(opened.transcript(batches.language_of_silence))

    def _mix_pieces(self) -> Iterator[str]:
        for window in self._opened.mix.windows():
            yield from self._window_pieces(window)
        yield "".join(word.word for word in self._held)

    def _window_pieces(self, window: Window) -> Iterator[str]:
        options = self._decoder.options
        [encoded] = encode(self._model, [window.samples], options.window)
        pieces = self._pieces_with_special_tokens if options.keep_special_tokens else self._plain_pieces
        hyp: WindowHypothesis | None
        for hyp in self._opened.mix.hypotheses(window, encoded):
            while hyp is not None:
                hyp = yield from pieces(hyp)

    def _plain_pieces(self, hyp: WindowHypothesis) -> _Pieces:
        window, detokenizer, tokens = hyp.window, IncrementalDecoder(self._model.tokenizer), []
        so_far, num_characters_given = WindowResult(window.span, hyp.slots["source_lang"], ""), 0
        num_firm = num_firm_tokens(self._decoder.token_limit(hyp))
        for token in self._decoder.generate(hyp):
            tokens.append(token)
            if len(tokens) > num_firm:
                continue
            so_far = replace(so_far, text=so_far.text + detokenizer.push(token))
            if window.overlaps_previous and not so_far.opening:
                if not has_whole_opening(so_far.text):
                    continue
                so_far = replace(so_far, opening=opening_words(self._model, replace(hyp, tokens=tokens)))
            # One more word than merging can drop, since the last one may still grow.
            text, _ = self._settled_text(so_far, SEAM_WORDS + 1 if window.overlaps_next else 0)
            yield text[num_characters_given:]
            num_characters_given = max(num_characters_given, len(text))
        hyp, rest = self._finish(hyp, tokens)
        result = window_result(self._decoder, hyp)
        text, self._held = self._settled_text(result, len(result.closing))
        self._previous = result
        yield text[num_characters_given:]
        self._flag_faults(hyp)
        return rest

    def _pieces_with_special_tokens(self, hyp: WindowHypothesis) -> _Pieces:
        detokenizer, tokens = IncrementalDecoder(self._model.tokenizer, keep_special_tokens=True), []
        yield detokenizer.push(self._model.prompt.encode(hyp.slots))
        for token in self._decoder.generate(hyp):
            tokens.append(token)
            yield detokenizer.push(token)
        yield detokenizer.flush()
        hyp, rest = self._finish(hyp, tokens)
        self._flag_faults(hyp)
        return rest

    def _settled_text(self, result: WindowResult, num_to_hold: int) -> tuple[str, list[Word]]:
        """The text from the held words up to the last `num_to_hold` words of `result`, and those words."""
        kept, words = merge_overlap(self._held, self._previous, result)
        num_free = max(len(words) - num_to_hold, 0)
        return "".join(word.word for word in [*kept, *words[:num_free]]), words[num_free:]

    def _finish(
        self, hyp: WindowHypothesis, tokens: list[int]
    ) -> tuple[WindowHypothesis, WindowHypothesis | None]:
        """`hyp` with its text, and the rest of its window if the text did not get that far."""
        has_ended = tokens[-1] == self._model.tokenizer.eos_id
        hyp = self._decoder.with_tokens(hyp, tokens[:-1] if has_ended else tokens, truncated=not has_ended)
        gaps = self._decoder.find_gaps(hyp)
        head, rest = self._decoder.split_off_rest(hyp, gaps)
        # Text that was shown cannot make room for words before its end.
        if gaps.skipped is not None and self._decoder.retry_around_skip(hyp, gaps.skipped):
            self.truncated = True
            self._warn(head.window, "skips speech. Without streaming, it is tried again")
        return head, rest

    def _flag_faults(self, hyp: WindowHypothesis) -> None:
        looped = hyp.looped or (not hyp.tokens_at_limit and any(self._decoder.retry_in_halves([hyp])))
        self.truncated, self.looped = self.truncated or hyp.truncated, self.looped or looped
        if looped:
            self._warn(hyp.window, "loops. Without streaming, it is tried again")
        elif hyp.truncated:
            self._warn(hyp.window, "stops before the speech does")

    def _warn(self, window: Window, fault: str) -> None:
        start, end = map(clock, window.span)
        warn(f"{self._where}: the text of {start} to {end} {fault}.")


def stream_inputs(
    model: PathLike,
    inputs: Sequence[Data],
    *,
    device: str | None = None,
    language: str | None = None,
    target_language: str | None = None,
    **settings: Any,
) -> Iterator[tuple[str | None, Iterator[str]]]:
    """For `--stream`: each row's name, unless it is the only one, and its pieces, which raise if it fails."""
    options, is_live = take_options(settings), len(inputs) == 1 and is_standard_input(inputs[0])
    with input_rows([] if is_live else inputs, with_text=False) as rows:
        loaded = ready_model(model, device)
        overrides = requested_slots(loaded, language, target_language, settings)
        decoder = streaming_decoder(loaded, options)

        def pieces(row: Row) -> Iterator[str]:
            if row.cut is None or row.problem:
                raise InputError(f"{row.where}: {row.problem}", row.problem_kind)
            yield from TextStream(decoder, clip_of(row, options, overrides))

        if is_live:
            yield None, TextStream(decoder, piped_clip(options, overrides))
        for row in rows:
            yield name_in(row.fields) if len(rows) > 1 else None, pieces(row)
