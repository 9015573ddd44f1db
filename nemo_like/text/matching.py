"""Gives an untimed transcript the times of the words that a model heard, and finds where they disagree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from nemo_like.text.alignment import matching_pairs
from nemo_like.text.normalizers import normalized_words
from nemo_like.text.scripts import with_leading_space
from nemo_like.text.timed import Word, cut_into_words, joined

# All in letters. A shorter run of equal words, such as "of the", also turns up in unrelated sentences.
_ANCHOR = 7
# A model mishears words, but seldom adds or loses more than a short one.
_MAX_ONE_SIDED, _MAX_SURPLUS, _SURPLUS_SHARE = 4, 6, 0.1
_MAX_EDITS, _MAX_EDIT_SHARE = 9, 0.55


@dataclass(frozen=True)
class Match:
    """Some of the transcript, and what was heard in its place. If they agree, it is not cut up further."""

    text: str
    heard: list[Word]
    agrees: bool


def _letters(text: str, normalizer: str = "basic") -> str:
    # A character of an unspaced script says about as much as a syllable of three letters.
    words = normalized_words(text, normalizer)
    return "".join(word * 3 if with_leading_space(word) == word else word for word in words)


def _is_near(written: str, heard: str) -> bool:
    shorter, longer = sorted(map(len, (written, heard)))
    if longer - shorter > (_MAX_SURPLUS + _SURPLUS_SHARE * shorter if shorter else _MAX_ONE_SIDED):
        return False
    allowed = int(max(_MAX_EDITS, _MAX_EDIT_SHARE * longer))
    return Levenshtein.distance(written, heard, score_cutoff=allowed) <= allowed


def _between_anchors(words: Sequence[str], heard: Sequence[Word], language: str) -> Match:
    text, normalizers = "".join(words), ["basic", "english"] if language == "en" else ["basic"]
    # The English normaliser knows that 21 is twenty-one.
    agrees = any(_is_near(_letters(text, name), _letters(joined(heard), name)) for name in normalizers)
    return Match(text, list(heard), agrees)


def _anchors(written: list[str], heard: list[str]) -> Iterator[tuple[int, int]]:
    run: list[tuple[int, int]] = []
    for i, j in [*matching_pairs(written, heard), (-1, -1)]:
        if run and run[-1] != (i - 1, j - 1):
            yield from run if len(run) > 1 and sum(len(written[k]) for k, _ in run) >= _ANCHOR else []
            run = []
        run.append((i, j))


def match_words(text: str, heard: Sequence[Word], language: str) -> list[Match]:
    """Their texts join to `text`. Each that agrees has both text and heard words."""
    words, found, reached = cut_into_words(text), [], (0, 0)
    anchors = _anchors([_letters(word) for word in words], [_letters(word.word) for word in heard])
    for i, j in [*anchors, (len(words), len(heard))]:
        if (i, j) != reached:
            found.append(_between_anchors(words[reached[0] : i], heard[reached[1] : j], language))
        if i < len(words):
            found.append(Match(words[i], [heard[j]], True))
        reached = (i + 1, j + 1)

    def is_one_sided(match: Match) -> bool:
        return not match.text or not match.heard

    # A small word that only one side has could belong to either neighbour, so it binds the two together.
    matches: list[Match] = []
    for before, match in zip([None, *found], found, strict=False):
        if before and before.agrees and match.agrees and (is_one_sided(before) or is_one_sided(match)):
            match = Match(matches[-1].text + match.text, matches.pop().heard + match.heard, True)
        matches.append(match)
    return [Match(m.text, m.heard, m.agrees and not is_one_sided(m)) for m in matches]
