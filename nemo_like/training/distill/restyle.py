"""Gives bare transcripts the case and punctuation that the starting model would write (`data.style`).

A model that trains on text with neither learns to write that way. So the starting model decodes each such
clip, under a constraint that lets it choose only the case of each given word, and the mark after it.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from lhotse.cut import Cut
from torch import Tensor

from nemo_like.data.corpus import Corpus
from nemo_like.data.cuts import (
    Row,
    composed,
    in_time_order,
    is_from_teacher,
    is_tokenized,
    slots_of,
    text_of,
    with_styled_texts,
)
from nemo_like.data.dataset import collate, tokenize
from nemo_like.data.loading import load_each
from nemo_like.data.overlap import digest_audio
from nemo_like.decoding.search import search
from nemo_like.files import to_json, write_lines
from nemo_like.formats.weights import reading
from nemo_like.inference.batch_size import MAX_BATCH_SIZE, default_batch_size, fitting_batch_size
from nemo_like.inference.encode import decoding
from nemo_like.inference.prepare import PreparedModel, prepare
from nemo_like.logging import Progress
from nemo_like.model import Model
from nemo_like.nn.sparse_window import cheapest_like
from nemo_like.parallel import chunked
from nemo_like.text.prompt import TIMED_SLOT, Slots
from nemo_like.text.style import bare_words, casings, has_case, is_bare, is_bare_corpus
from nemo_like.text.tokenizer import Tokenizer
from nemo_like.training.distill.labels import STYLES_FILE, LabelStore, Writer, read_label_file
from nemo_like.training.distill.shared_work import SharedWork
from nemo_like.training.placement import within_memory

FORMAT_VERSION = 1
_NUM_SAMPLED = 500
# A larger corpus is restyled batch by batch, since its run may read only a part of it.
_MAX_SECONDS_AHEAD = 10 * 3_600
_MARKS = (",", ".", "?", "!", ";", ":", " ?", " !")
# In nats. Only a casing's first token is scored, and this stands for each of its others.
_LATER_TOKEN_COST = 3.0
# In nats. Where a model wavers, a sentence starts with a capital, other words do not, letters that spell
# a word match, and the text ends with a mark.
_OPENING_BONUS, _CAPITAL_COST, _SPELLING_BONUS, _CLOSING_BONUS = 6.0, 1.0, 3.0, 3.0

# The text of each of a cut's supervisions, in time order. None leaves the cut as it is written.
Texts = list[str] | None


class _ForcedWords:
    """A logit bias under which a greedy search writes just these words, in any case and with any marks."""

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer, language: str) -> None:
        def spellings(word: str) -> dict[str, list[int]]:
            forms = casings(word, language)
            known = [form for form in forms if not tokenizer.unknown_characters(form, language)]
            ids = {form: tokenizer.encode(form, language) for form in known or forms[:1]}
            # The first token of a word in capitals says little, but an acronym is no longer that way.
            fewest = min(map(len, ids.values()))
            return {form: own for form, own in ids.items() if form not in forms[2:] or len(own) == fewest}

        self._words, self._eos_id = [*map(spellings, words)], tokenizer.eos_id
        stem = len(tokenizer.encode("1", language))
        marks = {mark: tokenizer.encode(f"1{mark}", language)[stem:] for mark in _MARKS}
        self._marks = {
            mark: ids[0]
            for mark, ids in marks.items()
            if len(ids) == 1 and not tokenizer.unknown_characters(mark, language)
        }
        self.written: list[str] = []
        self._pending: list[int] = []
        self._may_mark = False

    def _mark(self, logits: Tensor) -> list[int]:
        """Chooses any mark after a word from the logits (vocabulary,), and returns its token."""
        # The marks compete with all other tokens together, so a word that was misheard sways nothing.
        if not self._marks:
            return []
        probabilities = logits.softmax(dim=0)[list(self._marks.values())]
        bonus = _CLOSING_BONUS * (len(self.written) == len(self._words))
        if float(probabilities.sum().clamp(max=1).logit()) + bonus <= 0:
            return []
        mark = list(self._marks)[int(probabilities.argmax())]
        self.written[-1] += mark
        return [self._marks[mark]]

    def _word(self, logits: Tensor) -> list[int]:
        """Chooses the case of the next word from the logits (vocabulary,), and returns its tokens."""
        spellings = self._words[len(self.written)]
        previous = self.written[-1] if self.written else "."

        def preference(form: str) -> float:
            if previous.endswith((".", "?", "!")):
                bonus = _OPENING_BONUS * form[:1].isupper() - _CAPITAL_COST * sum(map(str.isupper, form[1:]))
            elif len(previous) == len(form) == 1 and previous.isupper():
                bonus = _SPELLING_BONUS * form.isupper()
            else:
                bonus = -_CAPITAL_COST * sum(map(str.isupper, form))
            first = float(logits[spellings[form][0]]) if spellings[form] else 0.0
            return first - _LATER_TOKEN_COST * len(spellings[form]) + bonus

        self.written.append(max(spellings, key=preference))
        self._may_mark = self.written[-1][-1].isalnum()
        return list(spellings[self.written[-1]])

    def __call__(self, logits: Tensor, tokens: Sequence[int]) -> None:
        if not self._pending and self._may_mark:
            self._pending, self._may_mark = self._mark(logits), False
        while not self._pending and len(self.written) < len(self._words):
            self._pending = self._word(logits)
        logits[self._pending.pop(0) if self._pending else self._eos_id] = torch.inf


def _with_opening_marks(words: Sequence[str], language: str) -> list[str]:
    """Spanish opens a question or an exclamation too."""
    words, start = list(words), 0
    for place, word in enumerate(words if language == "es" else ()):
        if word.endswith((".", "?", "!")):
            opener = {"?": "¿", "!": "¡"}.get(word[-1], "")
            if not any(opener in other for other in words[start : place + 1]):
                words[start] = opener + words[start]
            start = place + 1
    return words


def _slots(model: Model, cut: Cut) -> Slots:
    return model.prompt.resolve({**slots_of(cut), TIMED_SLOT: False})


def _restyled_batch(model: Model, cuts: Sequence[Cut], audio: Sequence[np.ndarray]) -> Iterator[Texts]:
    slots = [_slots(model, cut) for cut in cuts]
    words = [[bare_words(composed(s.text or "")) for s in in_time_order(cut)] for cut in cuts]
    constraints = [
        _ForcedWords([*itertools.chain(*own)], model.tokenizer, given["target_lang"])
        for own, given in zip(words, slots, strict=True)
    ]
    samples, lengths = (tensor.to(model.device) for tensor in collate(audio, 0.0, torch.float32))
    window = cheapest_like(model.network.encoder, model.window)
    found = search(
        model.network.decoder,
        model.network.encode(samples, lengths, window),
        [*map(model.prompt.encode, slots)],
        eos_id=model.tokenizer.eos_id,
        biases=constraints,
    )
    for cut, own, given, constraint, hypothesis in zip(cuts, words, slots, constraints, found, strict=True):
        written = iter(_with_opening_marks(constraint.written, given["target_lang"]))
        texts = [" ".join(itertools.islice(written, len(part))) for part in own]
        tokens = tokenize(with_styled_texts(cut, texts), model.tokenizer, model.prompt).prompted_transcript
        yield None if hypothesis.truncated or len(tokens) > model.max_tokens else texts


def restyled(model: Model, cuts: Sequence[Cut]) -> list[Texts]:
    """The texts of one batch. A cut that does not load stays as written, and training reports it."""
    loaded = {
        place: samples[: model.network.encoder.max_samples]
        for place, samples in enumerate(load_each(cuts))
        if isinstance(samples, np.ndarray)
    }

    def texts_of(places: Sequence[int]) -> list[Texts]:
        return list(_restyled_batch(model, [cuts[place] for place in places], [loaded[p] for p in places]))

    with decoding(model, "auto"):
        found = dict(zip(loaded, within_memory(texts_of, list(loaded)), strict=True)) if loaded else {}
    return [found.get(place) for place in range(len(cuts))]


def _batch_size(model: PreparedModel, seconds: float) -> int:
    if model.device.type != "cuda":
        return 2 * default_batch_size(model.source)
    return fitting_batch_size(model, seconds=seconds)


class Restyler:
    """Gives the restyled texts of a corpus's rows, under a `data.style`. It is false if no row changes.

    A small corpus is restyled ahead, and its texts are stored as labels. Any other is done batch by batch.
    """

    def __init__(self, corpus: Corpus, style: str, store: LabelStore) -> None:
        self._corpus, self._model, self._is_forced = corpus, store.model, style == "model"
        # The kinds of row that are restyled: a source's number, a language, and whether a teacher wrote it.
        self._groups = set() if style == "as_written" else set(self._bare_groups())
        self._texts: dict[int, Texts] = {}
        self._store, self._is_ahead = store, True
        if not self:
            return
        seconds = corpus.index.column("duration")[corpus.usable].sum()
        if seconds > _MAX_SECONDS_AHEAD or any(part.is_streamed for part in corpus.index.sources):
            self._is_ahead = False
            store.retain_teacher()
        else:
            self._texts = self._label_ahead(store)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def _language(self, cut: Cut | None) -> str | None:
        """The language of the cut's text, or None if the model may not restyle it."""
        model = self._model
        if cut is None or is_tokenized(cut) or "pnc" in slots_of(cut) or cut.duration > model.max_seconds:
            return None
        slots = _slots(model, cut)
        # Canary's own time tokens are a part of the text.
        is_plain = has_case(text := text_of(cut) or "") and model.prompt.plain_text(text, slots) == text
        return slots["target_lang"] if is_plain and slots["target_lang"] not in model.new_languages else None

    def _bare_groups(self) -> Iterator[tuple[int, str, bool]]:
        """The sources and languages whose text is bare, to judge by a sample. Labels are judged apart."""
        corpus = self._corpus
        for source, own in enumerate(np.split(corpus.usable, np.cumsum(corpus.counts(corpus.usable))[:-1])):
            texts = defaultdict(list)
            for place in random.Random(0).sample(range(len(own)), min(len(own), _NUM_SAMPLED)):
                if language := self._language(cut := corpus[int(own[place])].cut):
                    texts[language, is_from_teacher(cut)].append(text_of(cut) or "")
            yield from ((source, *kind) for kind in texts if self._is_forced or is_bare_corpus(texts[kind]))

    def _applies(self, source: int, cut: Cut) -> bool:
        language = self._language(cut)
        if self._is_forced:
            return language is not None
        return (source, language, is_from_teacher(cut)) in self._groups and is_bare(text_of(cut) or "")

    def _label_ahead(self, store: LabelStore) -> dict[int, Texts]:
        corpus = self._corpus
        cuts = {number: corpus[number].cut for number in corpus.usable.tolist()}
        chosen = [n for n, cut in cuts.items() if self._applies(corpus.index.source_of(n), cut)]

        def label(source: Model, work: SharedWork) -> Writer:
            model, texts = prepare(source, "auto"), dict[int, Texts]()
            durations = corpus.index.column("duration")

            def texts_of(task: Sequence[int]) -> list[Texts]:
                batches = chunked([cuts[chosen[place]] for place in task], _batch_size(model, longest))
                return [text for batch in batches for text in restyled(model, batch)]

            by_length = sorted(range(len(chosen)), key=lambda place: -durations[chosen[place]])
            longest = durations[chosen].max(initial=0)
            with Progress(f"Restyling {corpus.setting}", len(chosen)) as progress:
                for task, found in work.map(texts_of, [*chunked(by_length, MAX_BATCH_SIZE)]):
                    texts |= dict(zip(task, found, strict=True))
                    progress.advance(len(task))
            content = {"format_version": FORMAT_VERSION, "texts": [texts[place] for place in sorted(texts)]}
            return lambda folder: write_lines(folder / STYLES_FILE, [to_json(content)])

        digests, places = corpus.digests, np.searchsorted(corpus.usable, chosen).tolist()
        key_parts = ["styles", digests["text"], digests["audio"], places]
        path = store.folder(key_parts, lambda: digest_audio(map(cuts.get, chosen)), label) / STYLES_FILE
        stored = read_label_file(path, FORMAT_VERSION)
        with reading(path):
            return dict(zip(chosen, stored["texts"], strict=True))

    def texts(self, rows: Sequence[int] | Sequence[tuple[int, Row]]) -> list[Texts]:
        """The texts of one batch's rows: their numbers, or streamed rows with their source's number."""
        if self._is_ahead:
            return [self._texts.get(row) if isinstance(row, int) else None for row in rows]
        corpus = self._corpus
        pairs = [(corpus.index.source_of(row), corpus[row]) if isinstance(row, int) else row for row in rows]
        cuts = {place: row.cut for place, (source, row) in enumerate(pairs) if self._applies(source, row.cut)}
        found = (
            dict(zip(cuts, restyled(self._store.teacher(), [*cuts.values()]), strict=True)) if cuts else {}
        )
        return [found.get(place) for place in range(len(rows))]

    def example(self) -> str | None:
        """One of the texts, if they were worked out ahead."""
        texts = (" ".join(own) for own in self._texts.values() if own)
        return next((text for text in texts if 15 <= len(text) <= 60), None)
