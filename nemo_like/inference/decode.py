"""Searches for the text of windows, and tries again where it loops, is cut short or passes over speech."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import is_silent, quietest_point
from nemo_like.decoding.filters import suppress
from nemo_like.decoding.hotwords import Hotwords, Term, text_only_surprisal
from nemo_like.decoding.search import greedy_tokens, search
from nemo_like.inference.encode import cross_cache, encode
from nemo_like.inference.hypothesis import (
    Draft,
    Gaps,
    before_loop,
    divided,
    ends_in_loop,
    find_gaps,
    gaze_for,
    has_speech,
    num_copied_words,
    outruns_audio,
)
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.prepare import PreparedModel
from nemo_like.inference.statistics import Statistics
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.parallel import chunked
from nemo_like.text.words import is_spoken, split_words

# A short window that loops gets a beam first, since halving it could cut one of its few words.
_RETRY_BEAM, _MAX_RETRY_BEAM_SECONDS = 4, 10.0
# The shortest window that is halved, and the shortest half that is halved again.
_SPLIT_SECONDS = (2.0, 8.0)
# At the token limit, after a text that ended early, and beside skipped speech. The second is for a model
# that writes one word at a time.
_MAX_DIVISIONS, _MAX_EARLY_ENDS, _MAX_SKIPS = 7, 60, 6
# Parts that have fewer words more than their whole may only have spelt it in another way.
_SKIPPED_WORDS = 4
# A text that ended, but copies this many words, may have looped or may be true. Its halves tell which.
_DOUBTFUL_WORDS = 10


def _is_short(draft: Draft) -> bool:
    return draft.window.seconds <= _MAX_RETRY_BEAM_SECONDS


def _is_cased_or_digit(character: str) -> bool:
    return character.islower() or character.isupper() or character.isdigit()


def hotwords_for(model: Model, words: Sequence[str], language: str) -> Hotwords:
    """A word that starts with a small letter may also start a sentence."""
    tokenizer, terms = model.tokenizer, []
    for word in words:
        if tokenizer.unknown_characters(word, language):
            warn(f"the hotword {word} has characters that this model cannot write, and is left out.")
            continue
        forms = dict.fromkeys((word, word[:1].upper() + word[1:]))
        known = (form for form in forms if not tokenizer.unknown_characters(form, language))
        spellings = tuple(tuple(tokenizer.encode(form, language)) for form in known)
        terms.append(Term(spellings, needs_boundary=_is_cased_or_digit(word[-1:])))

    def is_boundary(token: int) -> bool:
        # A token may hold only a part of a character, which is then taken for a letter.
        first = tokenizer.bytes_of(token).decode(errors="replace")[:1]
        return not _is_cased_or_digit(first) and first != "\N{REPLACEMENT CHARACTER}"

    prompt = model.prompt.encode(model.prompt.resolve({"source_lang": language, "target_lang": language}))
    surprisal = partial(text_only_surprisal, model.network.decoder, prompt, tokenizer.eos_id)
    return Hotwords(terms, surprisal, is_boundary)


class Searcher:
    """Nothing here is random, and no window's result depends on another's."""

    def __init__(self, model: Model, options: DecodeOptions, statistics: Statistics) -> None:
        self.model, self.options, self.statistics = model, options, statistics
        self._hotwords: dict[str, Hotwords] = {}

    def _hotwords_in(self, language: str) -> Hotwords:
        if language not in self._hotwords:
            self._hotwords[language] = hotwords_for(self.model, self.options.hotwords, language)
        return self._hotwords[language]

    def _arguments(self, drafts: Sequence[Draft], beam: int) -> dict[str, Any]:
        model = self.model
        prompts = [model.prompt.encode(draft.slots) for draft in drafts]
        return {
            "eos_id": model.tokenizer.eos_id,
            "pad_id": model.tokenizer.pad_id,
            "prompts": prompts,
            "cross": cross_cache(model, [draft.encoded for draft in drafts]),
            "max_new_tokens": [
                model.max_new_tokens(len(draft.window.samples), len(prompt), beam)
                for draft, prompt in zip(drafts, prompts, strict=True)
            ],
            "filters": [
                suppress(model.suppressed_tokens, model.device),
                suppress(model.suppressed_first_tokens, model.device, only_first=True),
            ],
            "hotwords": [self._hotwords_in(d.slots["target_lang"]) for d in drafts if self.options.hotwords],
        }

    def _should_stop(self, draft: Draft, tokens: Sequence[int]) -> bool:
        self.statistics.num_generated_tokens += 1
        return outruns_audio(self.model, tokens, draft.window.seconds)

    def finished(self, draft: Draft, tokens: list[int], truncated: bool) -> Draft:
        looped = truncated and (
            ends_in_loop(tokens) or outruns_audio(self.model, tokens, draft.window.seconds)
        )
        return dataclasses.replace(draft, tokens=tokens, truncated=truncated, looped=looped)

    def search(self, drafts: Sequence[Draft], beam: int, per_token: bool = False) -> list[Draft]:
        if not drafts:
            return []
        gazes = [gaze_for(self.model, draft, with_padding=True) for draft in drafts]
        found = search(
            self.model.network.decoder,
            **self._arguments(drafts, beam),
            beam=beam,
            per_token=per_token,
            static_decoder=self.model.static_decoder if isinstance(self.model, PreparedModel) else None,
            should_stop=lambda clip, tokens: self._should_stop(drafts[clip], tokens),
            on_attention=lambda clip, *layer: gazes[clip].add(*layer),
        )
        return [
            dataclasses.replace(
                self.finished(d, h.tokens, h.truncated), attention=g.attention() if g else None
            )
            for d, h, g in zip(drafts, found, gazes, strict=True)
        ]

    def tokens(self, draft: Draft) -> Iterator[int]:
        """Those of a greedy search, each as it is chosen, with the end token if it comes."""
        return greedy_tokens(
            self.model.network.decoder,
            **self._arguments([draft], 1),
            should_stop=lambda _, tokens: self._should_stop(draft, tokens),
        )

    def solve(self, drafts: Sequence[Draft], depth: int = 0) -> list[list[Draft]]:
        """For each window, its text, or those of the parts that it had to be split into."""
        found = self.search(drafts, self.options.beam, self.model.search.per_token)
        short = [
            index
            for index, draft in enumerate(found)
            if draft.looped and draft.may_use_beam and self.options.beam < _RETRY_BEAM and _is_short(draft)
        ]
        retried = self.search([found[index] for index in short], _RETRY_BEAM)
        self.statistics.num_window_retries += len(short)
        for index, draft in zip(short, retried, strict=True):
            if draft.tokens and not draft.truncated:
                found[index] = draft
        solved = self.better_parts(found, depth)
        gaps = {index: self.gaps(draft) for index, draft in enumerate(found) if not solved[index]}
        for index, own in gaps.items():
            if own.skipped is not None:
                solved[index] = self.around_skip(found[index], own.skipped, depth)
        again: list[tuple[int, Draft]] = []
        for index in [index for index in gaps if not solved[index]]:
            head, rest = self.divide(found[index], gaps[index], may_overflow=not depth)
            if rest is not None and gaps[index].rest is not None:
                # A model that ends early also hears less well with speech behind its last word.
                again.append((index, self._fresh(head.window, head, num_divisions=rest.num_divisions)))
            elif head.looped:
                solved[index] = [dataclasses.replace(head, tokens=before_loop(self.model, head))]
            else:
                solved[index] = [head]
            again += [] if rest is None else [(index, rest)]
        # No more at once than the batch that fitted into memory.
        for batch in chunked(again, max(len(drafts), 1)):
            for (index, _), parts in zip(
                batch, self.solve([draft for _, draft in batch], depth), strict=True
            ):
                solved[index] += parts
        return solved

    def _has_words(self, draft: Draft) -> bool:
        return is_spoken(self.model.tokenizer.decode(draft.tokens))

    def gaps(self, draft: Draft) -> Gaps:
        if draft.truncated:
            return Gaps()
        if self._has_words(draft):
            return find_gaps(self.model, draft, self.options.window)
        return Gaps(skipped=quietest_point(draft.window.samples)) if has_speech(draft) else Gaps()

    def _fresh(self, window: Window, whole: Draft, **counts: Any) -> Draft:
        """A part of a draft's window, ready to be searched."""
        [encoded] = encode(self.model, [window.samples], self.options.window)
        counts = {"num_divisions": whole.num_divisions, "num_skips": whole.num_skips} | counts
        return Draft(window, whole.slots, encoded, [], may_use_beam=whole.may_use_beam, **counts)

    def around_skip(self, whole: Draft, cut: int, depth: int = 0) -> list[Draft]:
        """The drafts of the two sides of `cut`, if they have words that `whole` lacks, and otherwise none."""

        def num_words(parts: Sequence[Draft]) -> int:
            return sum(len(split_words(self.model.tokenizer.decode(part.tokens))) for part in parts)

        if whole.num_skips == _MAX_SKIPS:
            return []
        self.statistics.num_window_retries += 1
        parts = []
        for side in whole.window.halves(cut):
            parts += self.solve([self._fresh(side, whole, num_skips=whole.num_skips + 1)], depth)[0]
        least = num_words([whole]) + (_SKIPPED_WORDS if self._has_words(whole) else 1)
        return parts if num_words(parts) >= least and not any(part.looped for part in parts) else []

    def token_limit(self, draft: Draft) -> int:
        """Of a greedy search."""
        length = len(self.model.prompt.encode(draft.slots))
        return min(
            self.model.max_tokens - length, self.model.max_new_tokens(len(draft.window.samples), length, 1)
        )

    def _may_loop(self, draft: Draft) -> bool:
        return draft.looped or num_copied_words(self.model, draft.tokens) >= _DOUBTFUL_WORDS

    def divide(self, draft: Draft, gaps: Gaps, *, may_overflow: bool = True) -> tuple[Draft, Draft | None]:
        """What stays of a draft, and the rest of its window to search, if its text did not get that far."""
        head, rest = draft, None
        if gaps.rest is not None and draft.num_divisions < _MAX_EARLY_ENDS:
            self.statistics.num_early_ends += 1
            heard, rest = draft.window.halves(gaps.rest)
            head = dataclasses.replace(draft, window=heard)
        elif gaps.rest is not None or (gaps.skipped is not None and not self._has_words(draft)):
            head = dataclasses.replace(draft, truncated=True)
        elif draft.truncated and may_overflow and draft.num_divisions < _MAX_DIVISIONS:
            head, rest = (not self._may_loop(draft) and divided(self.model, draft)) or (draft, None)
        if rest is None:
            return head, None
        self.statistics.num_window_retries += 1
        return head, self._fresh(rest, draft, num_divisions=draft.num_divisions + 1)

    def better_parts(self, drafts: Sequence[Draft], depth: int = 0) -> list[list[Draft]]:
        """For each draft, those of its halves if it may loop and they are better, and otherwise none."""
        halves = [
            (index, half)
            for index, draft in enumerate(drafts)
            if depth < len(_SPLIT_SECONDS) and draft.window.seconds >= _SPLIT_SECONDS[depth]
            if self._may_loop(draft) or (depth and draft.truncated)
            for half in draft.window.halves(quietest_point(draft.window.samples))
            if not (self.options.vad and is_silent(half.samples))
        ]
        self.statistics.num_window_retries += len({index for index, _ in halves})
        parts: list[list[Draft]] = [[] for _ in drafts]
        # No more at once than the batch that fitted into memory.
        for start in range(0, len(halves), len(drafts)):
            batch = halves[start : start + len(drafts)]
            encoded = encode(self.model, [half.samples for _, half in batch], self.options.window)
            # Audio that has failed twice is seldom saved by a beam. A model can loop on all of a language.
            fresh = [
                Draft(half, drafts[i].slots, e, [], may_use_beam=depth == 0 and not _is_short(drafts[i]))
                for (i, half), e in zip(batch, encoded, strict=True)
            ]
            for (index, _), solved in zip(batch, self.solve(fresh, depth + 1), strict=True):
                parts[index] += solved
        return [split if self._is_better(split, d) else [] for split, d in zip(parts, drafts, strict=True)]

    def _is_better(self, parts: Sequence[Draft], whole: Draft) -> bool:
        if whole.truncated or not parts:
            return any(not part.truncated for part in parts)
        before, *after = (len(split_words(self.model.tokenizer.decode(d.tokens))) for d in (whole, *parts))
        num_gone = before - sum(after)
        return not any(p.truncated for p in parts) and 2 * num_gone > num_copied_words(
            self.model, whole.tokens
        )
