"""Joins the texts of overlapping chunks, so that the words in an overlap appear once."""

from collections.abc import Iterable

from nemo_like.text.normalizers import basic
from nemo_like.text.scripts import with_leading_space, word_spans

# More words, or characters of an unspaced script, than fit into the one-second overlap.
_SEAM_WORDS = 8
# Words that may be dropped on both sides together, beyond two for each further word that matches.
_SLACK = 3


def _seam(left: list[str], right: list[str]) -> tuple[int, int] | None:
    """Where a run of words common to the end of `left` and the start of `right` ends in each.

    Words after the run in `left` and before it in `right` were cut by a chunk's edge, and are dropped.
    The more there are, the likelier it is that the run is a common word met twice.
    """
    best, best_merit = None, -1
    for i in range(len(left)):
        for j in range(len(right)):
            run = 0
            while i + run < len(left) and j + run < len(right) and left[i + run] == right[j + run] != "":
                run += 1
            merit = _SLACK + 2 * (run - 1) - (len(left) - i - run) - j
            if run and merit > best_merit:
                best, best_merit = (i + run, j + run), merit
    return best


def merge_texts(texts: Iterable[str]) -> str:
    pieces: list[str] = []
    for text in texts:
        previous = pieces[-1] if pieces else ""
        left, right = word_spans(previous)[-_SEAM_WORDS:], word_spans(text)[:_SEAM_WORDS]
        seam = _seam(
            [basic(previous[start:end]).strip() for start, end in left],
            [basic(text[start:end]).strip() for start, end in right],
        )
        if seam is None:
            pieces.append(with_leading_space(text))
            continue
        # The last common word comes from the new chunk, which heard what follows and so punctuates it
        # rightly, unless it is that chunk's first word and has a capital for no other reason.
        (old_start, old_end), (new_start, new_end) = left[seam[0] - 1], right[seam[1] - 1]
        old_word, new_word = previous[old_start:old_end], text[new_start:new_end]
        initial = old_word[0] if old_word[0].lower() == new_word[0].lower() else new_word[0]
        pieces[-1] = previous[:old_start]
        pieces.append(initial + text[new_start + 1 :])
    return "".join(pieces).strip()
