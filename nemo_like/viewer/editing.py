"""The server's side of the editor. Each request names its row and the state that it wants.

So one that comes late or twice does no harm. The editor itself is static/editor.js.
"""

from collections.abc import Callable
from functools import partial

from rapidfuzz.distance import Levenshtein

from nemo_like.data.cuts import in_time_order
from nemo_like.errors import InputError
from nemo_like.text.words import cut_into_words
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.edits import EditConflict
from nemo_like.viewer.events import EventChannel, PageEvent, Reply, Replying
from nemo_like.viewer.predictions import RowScorer
from nemo_like.viewer.reading import RowEntry
from nemo_like.viewer.render import row_state
from nemo_like.viewer.state import Session


def listen_for_edits(channel: EventChannel) -> None:
    channel.answer("edit", _edit)
    channel.answer("predictions", partial(_predictions, channel.workspace.scorer))


def editable_row(dataset: EditableDataset, entry: RowEntry) -> Reply:
    """A row's state, and if it has several cues, the start and end of each. A broken row has no times."""
    state = row_state(dataset, entry)
    if entry.num_cues <= 1:
        return state
    cut = dataset.row(entry).cut
    times = [(cue.start, cue.end) for cue in in_time_order(cut)] if cut else [None] * entry.num_cues
    return state | {"cues": times}


def _edit(session: Session, event: PageEvent) -> Reply:
    key, wanted = event.details["row"], event.details
    dataset, entry = session.find(key)
    if "text" in wanted:
        # A page may save twice before it hears of the first. Its own text is no conflict.
        present = dataset.text_of(entry) or ""
        seen = present if session.saved.get(key) == present else str(wanted["seen"])
        try:
            dataset.correct(entry, str(wanted["text"]), seen=seen)
        except EditConflict as error:
            return {"row": editable_row(dataset, entry), "conflict": str(error)}
        session.saved[key] = dataset.text_of(entry) or ""
    if "excluded" in wanted:
        dataset.exclude(entry, bool(wanted["excluded"]))
    return {"row": editable_row(dataset, entry)}


def _predictions(scorer: RowScorer, session: Session, event: PageEvent) -> Callable[[], Replying]:
    """What each predictor wrote for the row, or for its `cue`."""

    def steps() -> Replying:
        yield {}
        dataset, entry = session.find(event.details["row"])
        if not scorer.predictors:
            raise InputError("Start the viewer with --model or --results to take a model's text.")
        scorer.prepare(dataset, [entry])
        known = [scored.prediction for scored in scorer.scores(dataset, entry) if scored]
        if not (texts := [prediction.text.strip() for prediction in known if prediction.problem is None]):
            raise InputError(f"There is no prediction to take. {known[0].problem}")
        if entry.num_cues > 1:
            lines = (dataset.text_of(entry) or "").split("\n")
            texts = [split_among_cues(text, lines)[event.details["cue"]] for text in texts]
        return {"texts": texts}

    return steps


def split_among_cues(text: str, lines: list[str]) -> list[str]:
    """Gives each word of a whole recording's `text` to the cue that has the word that it aligns with."""
    own = [(word, cue) for cue, line in enumerate(lines) for word in cut_into_words(line)] or [("", 0)]
    words, parts = cut_into_words(text), [""] * len(lines)
    for block in Levenshtein.opcodes([_bare(word) for word, _ in own], list(map(_bare, words))):
        for offset, word in enumerate(words[block.dest_start : block.dest_end]):
            place = max(min(block.src_start + offset, block.src_end - 1), 0)
            parts[own[place][1]] += word
    return [part.strip() for part in parts]


def _bare(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))
