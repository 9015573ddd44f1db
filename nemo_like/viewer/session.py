"""What all browser tabs share, and what each has to itself."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nemo_like.data.augment import Augmentation
from nemo_like.errors import InputError
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.listing import Listing
from nemo_like.viewer.media import Media
from nemo_like.viewer.mistakes import Judge
from nemo_like.viewer.predictions import ModelPredictor
from nemo_like.viewer.screen import Screen
from nemo_like.viewer.surveys import Survey

_MAX_TABS = 32
_NUM_CLICKABLE = 1_000


@dataclass
class Tab:
    listing: Listing | None = None
    # The source, query and order that the listing was made for.
    listed_by: object = None
    surveys: dict[str, Survey] = field(default_factory=dict)
    selected: str | None = None
    shown: OrderedDict[str, Entry] = field(default_factory=OrderedDict)
    screen: Screen = field(default_factory=Screen)
    # How many of the page's events have been handled.
    num_events: int = 0
    lock: threading.RLock = field(default_factory=threading.RLock)


@dataclass
class Workspace:
    corpora: Sequence[Corpus]
    judge: Judge
    augmentation: Augmentation
    # Where mended manifests go.
    output_folder: Path
    media: Media = field(default_factory=Media)
    _tabs: OrderedDict[str, Tab] = field(default_factory=OrderedDict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        for corpus in self.corpora:
            corpus.findings.model = self.models[-1].model if self.models else None

    @property
    def models(self) -> list[ModelPredictor]:
        return [predictor for predictor in self.judge.predictors if isinstance(predictor, ModelPredictor)]

    def tab(self, session: str) -> Tab:
        with self._lock:
            self._tabs[session] = tab = self._tabs.pop(session, None) or Tab()
            if len(self._tabs) > _MAX_TABS:
                self._tabs.popitem(last=False)[1].screen.close()
            return tab

    def key(self, corpus: Corpus, number: int) -> str:
        """What a row is called in the page: never its place in a table, which sorting would change."""
        return f"{self.corpora.index(corpus)}:{number}"

    def remember(self, tab: Tab, corpus: Corpus, entries: Iterable[Entry]) -> None:
        with tab.lock:
            for entry in entries:
                tab.shown[key := self.key(corpus, entry.number)] = entry
                tab.shown.move_to_end(key)
            while len(tab.shown) > _NUM_CLICKABLE:
                tab.shown.popitem(last=False)

    def find(self, tab: Tab, key: str) -> tuple[Corpus, Entry]:
        source, _, number = key.partition(":")
        if not (
            source.isdecimal() and number.isdecimal() and int(source) < len(self.corpora) and int(number)
        ):
            raise InputError("Select a row first.")
        corpus = self.corpora[int(source)]
        entry = tab.shown.get(key) or corpus.entry(int(number), corpus.record_at(int(number)))
        self.remember(tab, corpus, [entry])
        return corpus, entry

    def close(self, seconds: float) -> None:
        """Ends the jobs, and waits so long for them to clear up."""
        deadline = time.monotonic() + seconds
        with self._lock:
            threads = [thread for tab in self._tabs.values() for thread in tab.screen.close()]
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
