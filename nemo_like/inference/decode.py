"""Decodes encoded windows into text, and tries again where a text loops, passes over speech or is cut short.

`WindowDecoder.decode` is the whole policy. Where Whisper falls back to sampling at a higher temperature, it
falls back to a beam and then to parts of the window, so nothing here is random.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import is_silent, quietest_point
from nemo_like.decoding.filters import suppress
from nemo_like.decoding.hotwords import Hotwords, Term, text_only_surprisal
from nemo_like.decoding.search import greedy_tokens, search
from nemo_like.errors import require_choice
from nemo_like.inference.encode import cross_cache, encode
from nemo_like.inference.hypothesis import (
    Gaps,
    WindowHypothesis,
    attention_recorder,
    ends_in_loop,
    find_gaps,
    has_speech,
    num_copied_words,
    outruns_audio,
    split_at_token_limit,
    trim_loop,
)
from nemo_like.inference.options import DecodeOptions, context_slots
from nemo_like.inference.prepare import PreparedModel
from nemo_like.inference.results import Statistics
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.sparse_window import windows_of
from nemo_like.parallel import chunked
from nemo_like.text.words import is_spoken, split_words

# A short window that loops gets a beam first, since halving it could cut one of its few words.
_RETRY_BEAM, _MAX_RETRY_BEAM_SECONDS = 4, 10.0
# The shortest window that is halved, and the shortest half that is halved again.
_MIN_SECONDS_TO_HALVE = (2.0, 8.0)
# How often one window is split: at the token limit, after a text that ended early, and beside skipped speech.
# The second is for a model that writes one word at a time.
_MAX_SPLITS_AT_LIMIT, _MAX_EARLY_ENDS, _MAX_SKIPS = 7, 60, 6
# Parts that gain fewer words than this over their whole may only have spelt it in another way.
_MIN_RECOVERED_WORDS = 4
# A text that ended, but copies this many words, may have looped or may be true. Its halves tell which.
_DOUBTFUL_WORDS = 10


class WindowDecoder:
    """Turns windows into text with one model and one set of options, and counts its work in `statistics`.

    No window's result depends on another's. Call it inside `decoding`, which sets the precision.
    """

    def __init__(
        self,
        model: Model,
        options: DecodeOptions,
        statistics: Statistics | None = None,
        on_token: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises InputError if the model cannot do what `options` ask.

        `on_token` is called between the steps of a search. It may decode something else, or raise to end it.
        """
        self.on_token = on_token
        self.model, self.options, self.statistics = model, options, statistics or Statistics()
        if options.window is not None:
            require_choice("This model's window", options.window, windows_of(model.network.encoder))
        self.context_slots = context_slots(model, options)
        self._hotwords_by_language: dict[str, Hotwords] = {}

    def with_options(self, **changes: Any) -> "WindowDecoder":
        """A decoder of the same model and statistics. Hotwords that stay the same are not spelt again."""
        other = WindowDecoder(self.model, replace(self.options, **changes), self.statistics, self.on_token)
        if other.options.hotwords == self.options.hotwords:
            other._hotwords_by_language = self._hotwords_by_language
        return other

    def decode(self, hyps: Sequence[WindowHypothesis], depth: int = 0) -> list[list[WindowHypothesis]]:
        """For each window, its text, or the texts of the parts that it had to be split into.

        `depth` is how many times these windows have been halved.
        """
        hyps = self.search(hyps, self.options.beam, per_token=self.model.search.per_token)
        hyps = self._retry_with_beam(hyps)
        decoded = self.retry_in_halves(hyps, depth)
        gaps = {index: self.find_gaps(hyp) for index, hyp in enumerate(hyps) if not decoded[index]}
        for index, gap in gaps.items():
            if gap.skipped is not None:
                decoded[index] = self.retry_around_skip(hyps[index], gap.skipped, depth)

        again: list[tuple[int, WindowHypothesis]] = []
        for index in [index for index in gaps if not decoded[index]]:
            head, rest = self.split_off_rest(hyps[index], gaps[index], at_token_limit=not depth)
            if rest is not None and gaps[index].rest is not None:
                # A model that ends early also makes more errors with speech behind its last word.
                again.append((index, self._part(head, head.window, num_continuations=rest.num_continuations)))
            else:
                decoded[index] = [trim_loop(self.model, head) if head.looped else head]
            if rest is not None:
                again.append((index, rest))
        # No more at once than the batch that memory had room for.
        for batch in chunked(again, max(len(hyps), 1)):
            for (index, _), parts in zip(batch, self.decode([hyp for _, hyp in batch], depth), strict=True):
                decoded[index] += parts
        return decoded

    # One search

    def search(
        self, hyps: Sequence[WindowHypothesis], beam: int = 1, *, per_token: bool = False
    ) -> list[WindowHypothesis]:
        """The hypotheses with their tokens, from one search and no second try."""
        if not hyps:
            return []
        recorders = [attention_recorder(self.model, hyp, with_padding=True) for hyp in hyps]
        results = search(
            self.model.network.decoder,
            **self._search_arguments(hyps, beam),
            beam=beam,
            per_token=per_token,
            compiled_step=self.model.compiled_step if isinstance(self.model, PreparedModel) else None,
            on_attention=lambda row, *layer: recorders[row].add(*layer),
        )
        return [
            replace(
                self.with_tokens(hyp, result.tokens, result.truncated),
                attention=recorder.attention() if recorder else None,
            )
            for hyp, result, recorder in zip(hyps, results, recorders, strict=True)
        ]

    def generate(self, hyp: WindowHypothesis) -> Iterator[int]:
        """The tokens of a greedy search, each as it is chosen, with the end token if it comes."""
        return greedy_tokens(self.model.network.decoder, **self._search_arguments([hyp], 1))

    def token_limit(self, hyp: WindowHypothesis) -> int:
        """The most tokens that `generate` can give."""
        model, length = self.model, len(self.model.prompt.encode(hyp.slots))
        return min(model.max_tokens - length, model.max_new_tokens(len(hyp.window.samples), length, 1))

    def with_tokens(self, hyp: WindowHypothesis, tokens: list[int], truncated: bool) -> WindowHypothesis:
        """`hyp` with the outcome of a search, and with whether that was a loop."""
        looped = truncated and (ends_in_loop(tokens) or outruns_audio(self.model, tokens, hyp.window.seconds))
        return replace(hyp, tokens=tokens, truncated=truncated, looped=looped)

    def _search_arguments(self, hyps: Sequence[WindowHypothesis], beam: int) -> dict[str, Any]:
        model = self.model
        prompts = [model.prompt.encode(hyp.slots) for hyp in hyps]

        def should_stop(row: int, tokens: Sequence[int]) -> bool:
            self.statistics.num_generated_tokens += 1
            self.on_token()
            return outruns_audio(model, tokens, hyps[row].window.seconds)

        return {
            "eos_id": model.tokenizer.eos_id,
            "pad_id": model.tokenizer.pad_id,
            "prompts": prompts,
            "cross": cross_cache(model, [hyp.encoded for hyp in hyps]),
            "max_new_tokens": [
                model.max_new_tokens(len(hyp.window.samples), len(prompt), beam)
                for hyp, prompt in zip(hyps, prompts, strict=True)
            ],
            "filters": [
                suppress(model.suppressed_tokens, model.device),
                suppress(model.suppressed_first_tokens, model.device, only_first=True),
            ],
            "hotwords": [self._hotwords(hyp.slots["target_lang"]) for hyp in hyps if self.options.hotwords],
            "should_stop": should_stop,
        }

    def _hotwords(self, language: str) -> Hotwords:
        if language not in self._hotwords_by_language:
            self._hotwords_by_language[language] = _spell_hotwords(
                self.model, self.options.hotwords, language
            )
        return self._hotwords_by_language[language]

    # Loops

    def _retry_with_beam(self, hyps: Sequence[WindowHypothesis]) -> list[WindowHypothesis]:
        """Replaces each short window's loop with the text of a beam search, if that one ends."""
        looped = {
            index: hyp
            for index, hyp in enumerate(hyps)
            if hyp.looped and hyp.may_use_beam and self.options.beam < _RETRY_BEAM and _is_short(hyp)
        }
        retried = zip(looped, self.search([*looped.values()], _RETRY_BEAM), strict=True)
        self.statistics.num_window_retries += len(looped)
        mended = {index: hyp for index, hyp in retried if hyp.tokens and not hyp.truncated}
        return [mended.get(index, hyp) for index, hyp in enumerate(hyps)]

    def retry_in_halves(
        self, hyps: Sequence[WindowHypothesis], depth: int = 0
    ) -> list[list[WindowHypothesis]]:
        """For each text, those of its window's halves if it may loop and they are better, or else none."""
        halves = [
            (index, half)
            for index, hyp in enumerate(hyps)
            if depth < len(_MIN_SECONDS_TO_HALVE) and hyp.window.seconds >= _MIN_SECONDS_TO_HALVE[depth]
            if self._may_loop(hyp) or (depth and hyp.truncated)
            for half in hyp.window.halves(quietest_point(hyp.window.samples))
            if not (self.options.vad and is_silent(half.samples))
        ]
        self.statistics.num_window_retries += len({index for index, _ in halves})
        parts: list[list[WindowHypothesis]] = [[] for _ in hyps]
        # No more at once than the batch that memory had room for.
        for batch in chunked(halves, max(len(hyps), 1)):
            encoded = encode(self.model, [half.samples for _, half in batch], self.options.window)
            # Audio that has failed twice is seldom saved by a beam. A model can loop on all of a language.
            fresh = [
                WindowHypothesis(half, hyps[i].slots, own, may_use_beam=not depth and not _is_short(hyps[i]))
                for (i, half), own in zip(batch, encoded, strict=True)
            ]
            for (index, _), decoded in zip(batch, self.decode(fresh, depth + 1), strict=True):
                parts[index] += decoded
        return [own if self._loops_less(own, hyp) else [] for own, hyp in zip(parts, hyps, strict=True)]

    def _may_loop(self, hyp: WindowHypothesis) -> bool:
        return hyp.looped or num_copied_words(self.model, hyp.tokens) >= _DOUBTFUL_WORDS

    def _loops_less(self, parts: Sequence[WindowHypothesis], whole: WindowHypothesis) -> bool:
        if whole.truncated or not parts:
            return any(not part.truncated for part in parts)
        if any(part.truncated for part in parts):
            return False
        num_words_gone = self._num_words(whole) - self._num_words(*parts)
        return 2 * num_words_gone > num_copied_words(self.model, whole.tokens)

    # Speech that the text lacks

    def find_gaps(self, hyp: WindowHypothesis) -> Gaps:
        """Where the window has speech that a text which ended passes over."""
        if hyp.truncated:
            return Gaps()
        if self._has_words(hyp):
            return find_gaps(self.model, hyp, self.options.window)
        return Gaps(skipped=quietest_point(hyp.window.samples)) if has_speech(hyp.window) else Gaps()

    def retry_around_skip(self, whole: WindowHypothesis, cut: int, depth: int = 0) -> list[WindowHypothesis]:
        """The texts on each side of the sample `cut`, if they have words that `whole` lacks, or else none."""
        if whole.num_skips == _MAX_SKIPS:
            return []
        self.statistics.num_window_retries += 1
        parts = []
        for side in whole.window.halves(cut):
            parts += self.decode([self._part(whole, side, num_skips=whole.num_skips + 1)], depth)[0]
        least = self._num_words(whole) + (_MIN_RECOVERED_WORDS if self._has_words(whole) else 1)
        return parts if self._num_words(*parts) >= least and not any(part.looped for part in parts) else []

    def split_off_rest(
        self, hyp: WindowHypothesis, gaps: Gaps, *, at_token_limit: bool = True
    ) -> tuple[WindowHypothesis, WindowHypothesis | None]:
        """What stays of a text, and the rest of its window to search, if the text did not get that far."""
        head, rest = hyp, None
        if gaps.rest is not None and hyp.num_continuations < _MAX_EARLY_ENDS:
            self.statistics.num_early_ends += 1
            covered, rest = hyp.window.halves(gaps.rest)
            head = replace(hyp, window=covered)
        elif gaps.rest is not None or (gaps.skipped is not None and not self._has_words(hyp)):
            head = replace(hyp, truncated=True)
        elif hyp.truncated and at_token_limit and hyp.num_continuations < _MAX_SPLITS_AT_LIMIT:
            head, rest = (not self._may_loop(hyp) and split_at_token_limit(self.model, hyp)) or (hyp, None)
        if rest is None:
            return head, None
        self.statistics.num_window_retries += 1
        return head, self._part(hyp, rest, num_continuations=hyp.num_continuations + 1)

    def _part(self, whole: WindowHypothesis, window: Window, **counts: Any) -> WindowHypothesis:
        """A part of `whole`'s window, encoded and ready to be searched."""
        [encoded] = encode(self.model, [window.samples], self.options.window)
        counts = {"num_continuations": whole.num_continuations, "num_skips": whole.num_skips} | counts
        return WindowHypothesis(window, whole.slots, encoded, may_use_beam=whole.may_use_beam, **counts)

    def _has_words(self, hyp: WindowHypothesis) -> bool:
        return is_spoken(self.model.tokenizer.decode(hyp.tokens))

    def _num_words(self, *hyps: WindowHypothesis) -> int:
        return sum(len(split_words(self.model.tokenizer.decode(hyp.tokens))) for hyp in hyps)


def _is_short(hyp: WindowHypothesis) -> bool:
    return hyp.window.seconds <= _MAX_RETRY_BEAM_SECONDS


def _spell_hotwords(model: Model, words: Sequence[str], language: str) -> Hotwords:
    """The tokens of each word, as given and as it would start a sentence."""

    def is_in_word(character: str) -> bool:
        return character.islower() or character.isupper() or character.isdigit()

    def is_boundary(token: int) -> bool:
        # A token may hold only a part of a character, which is then taken for a letter.
        first = tokenizer.bytes_of(token).decode(errors="replace")[:1]
        return not is_in_word(first) and first != "\N{REPLACEMENT CHARACTER}"

    tokenizer, terms = model.tokenizer, []
    for word in words:
        if tokenizer.unknown_characters(word, language):
            warn(f"the hotword {word} has characters that this model cannot write, and is left out.")
            continue
        forms = dict.fromkeys((word, word[:1].upper() + word[1:]))
        known = (form for form in forms if not tokenizer.unknown_characters(form, language))
        spellings = tuple(tuple(tokenizer.encode(form, language)) for form in known)
        terms.append(Term(spellings, needs_boundary=is_in_word(word[-1:])))
    prompt = model.prompt.encode(model.prompt.resolve({"source_lang": language, "target_lang": language}))
    surprisal = partial(text_only_surprisal, model.network.decoder, prompt, tokenizer.eos_id)
    return Hotwords(terms, surprisal, is_boundary)
