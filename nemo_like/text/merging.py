"""Joins the texts of overlapping chunks, so that the words in an overlap appear once.

Text alone cannot tell a word that two chunks both heard from one that was said twice, so times decide.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from nemo_like.text.normalizers import basic
from nemo_like.text.segments import Word

# More words, or characters of an unspaced script, than fit into the one-second overlap.
SEAM_WORDS = 10
# How far apart two chunks may time the same word. A longer run of equal words is allowed more.
_TOLERANCE_SECONDS, _MAX_TOLERANCE_SECONDS = 0.4, 1.0
_SECONDS_A_WORD_OUTWEIGHS = 0.05
_GAP_SECONDS = 0.15


@dataclass(frozen=True)
class Seam:
    """Where two chunks join: how many words to drop from the end of one and from the start of the next."""

    num_closing: int
    num_opening: int
    # The new spelling of the first word that stays in the next chunk, if both chunks heard it.
    shared_word: str | None = None


def _shared_run(closing: Sequence[Word], opening: Sequence[Word]) -> tuple[int, int, int] | None:
    """Where the same words at the same times start in each, and their number."""
    left, right = ([basic(word.word).split() for word in words] for words in (closing, opening))
    candidates = []
    for i in range(len(left)):
        for j in range(len(right)):
            run = 0
            while i + run < len(left) and j + run < len(right) and left[i + run] == right[j + run]:
                run += 1
            if not run:
                continue
            gap = fmean(abs(closing[i + k].middle - opening[j + k].middle) for k in range(run))
            if gap <= min(_TOLERANCE_SECONDS * run, _MAX_TOLERANCE_SECONDS):
                candidates.append((gap - _SECONDS_A_WORD_OUTWEIGHS * run, (i, j, run)))
    return min(candidates)[1] if candidates else None


def find_seam(closing: Sequence[Word], opening: Sequence[Word], overlap: tuple[float, float]) -> Seam:
    """Where to join two chunks: `closing` ends one, `opening` starts the next, and both cover `overlap`."""
    if (shared := _shared_run(closing, opening)) is not None:
        i, j, run = shared
        # Models skip words that repeat. The new chunk's stay if the old one has a gap in their place.
        lag = fmean(opening[j + k].middle - closing[i + k].middle for k in range(run))
        gap_start = closing[i - 1].end + lag + _GAP_SECONDS if i else math.inf
        if num_skipped := sum(word.middle > gap_start for word in opening[:j]):
            return Seam(len(closing) - i, j - num_skipped)
        old, new = closing[i + run // 2].word, opening[j + run // 2].word
        # The new chunk heard what follows and so punctuates rightly. The old one knows the space and capital.
        space, old, new = old[: len(old) - len(old.lstrip())], old.lstrip(), new.lstrip()
        initial = old[0] if old[0].lower() == new[0].lower() else new[0]
        return Seam(len(closing) - i - run // 2, j + run // 2, space + initial + new[1:])

    # Each chunk is trusted on its own side of the middle, and beyond it where the other heard nothing.
    num_kept = sum(word.middle < fmean(overlap) for word in closing)
    reached = max(closing[num_kept - 1].end if num_kept else 0.0, overlap[0])
    num_dropped = sum(word.middle < min(reached, overlap[1]) for word in opening)
    resumes = opening[num_dropped].start if num_dropped < len(opening) else overlap[1]
    num_kept += sum(word.middle < resumes for word in closing[num_kept:])
    return Seam(len(closing) - num_kept, num_dropped)
