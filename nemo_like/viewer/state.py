"""What the server keeps: a `Workspace` that all browser tabs share, and a `Session` and `Screen` for each.

The page is made of named parts. Slow work runs in jobs that draw those parts on the session's `Screen`, and
the browser fetches what has changed there (see `events`).
"""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from cachetools import LRUCache

from nemo_like.data.augment import Augmentation
from nemo_like.errors import InputError
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.media import MediaCache
from nemo_like.viewer.predictions import RowScorer
from nemo_like.viewer.reading import RowEntry
from nemo_like.viewer.render import problem
from nemo_like.viewer.scan import Scan, explain

# New contents for parts of the page, by their names. They are shown together.
Updates: TypeAlias = dict[str, str]
Steps: TypeAlias = Generator[Updates, None, None]
# A job, which yields its updates as it goes. It must be safe to run again from its start.
Drawing: TypeAlias = Callable[[], Steps]

_MAX_SESSIONS = 32
# Rows that were shown are kept, so that a click on one does not read the source again.
_NUM_CLICKABLE = 1_000
# A page that has not asked for this long is closed or asleep. Its jobs stop, and start again if it wakes.
_UNWATCHED_SECONDS = 10.0
# Jobs that end this soon after each other are sent together, which spares a slow link a round trip.
_GATHERING_SECONDS = 0.05
# One count for all screens, so that a page can go on with a new one after its own was forgotten.
_versions = itertools.count(1)


@dataclass
class Workspace:
    """The data sets, predictors and settings that the viewer was started with, and its sessions."""

    datasets: Sequence[EditableDataset]
    scorer: RowScorer
    augmentation: Augmentation
    # Where mended manifests go.
    output_folder: Path
    # What --language says is spoken.
    language: str | None = None
    media: MediaCache = field(default_factory=MediaCache)
    _sessions: OrderedDict[str, "Session"] = field(default_factory=OrderedDict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def session(self, name: str) -> "Session":
        """A new one if the name is new. The one that has been idle longest makes room for it."""
        with self._lock:
            self._sessions[name] = session = self._sessions.pop(name, None) or Session(self.datasets)
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)[1].screen.close()
            return session

    def close(self, seconds: float = 5.0) -> None:
        """Ends the jobs, and waits up to `seconds` for them to clear up."""
        deadline = time.monotonic() + seconds
        with self._lock:
            threads = [thread for session in self._sessions.values() for thread in session.screen.close()]
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


class Session:
    """One browser tab's own state: what it is reading, which row it has selected, and what it shows."""

    def __init__(self, datasets: Sequence[EditableDataset]) -> None:
        self.screen = Screen()
        # The scan behind each of the page's tabs, by the tab's name.
        self.scans: dict[str, Scan] = {}
        # The key of the row in the panel.
        self.selected: str | None = None
        # The text that it last saved for each row.
        self.saved: LRUCache[str, str] = LRUCache(_NUM_CLICKABLE)
        self.lock = threading.RLock()
        self._datasets = datasets
        self._shown: LRUCache[tuple[str, int], RowEntry] = LRUCache(_NUM_CLICKABLE)
        self._last_event = 0

    def accept(self, event_number: int) -> bool:
        """False for an event that was handled already. The page sends each until it has had an answer."""
        is_new, self._last_event = event_number > self._last_event, max(event_number, self._last_event)
        return is_new

    def remember(self, dataset: EditableDataset, entries: Iterable[RowEntry]) -> None:
        """Call it with rows that are about to be shown."""
        with self.lock:
            self._shown.update(((dataset.key(entry), dataset.generation), entry) for entry in entries)

    def find(self, key: str) -> tuple[EditableDataset, RowEntry]:
        """The row that the page calls `key`, where it is now."""
        dataset = self.dataset_of(key)
        dataset.refresh()
        with self.lock:
            entry = self._shown.get((key, dataset.generation))
        if entry is None:
            entry = dataset.find(key)
            self.remember(dataset, [entry])
        return dataset, entry

    def dataset_of(self, key: str) -> EditableDataset:
        index = key.partition(":")[0]
        if not (index.isdecimal() and int(index) < len(self._datasets)):
            raise InputError("Select a row first.")
        return self._datasets[int(index)]


@dataclass(eq=False)
class _Job:
    parts: Sequence[str]
    draw: Drawing
    is_paused: bool = False


@dataclass(frozen=True)
class ScreenChanges:
    """The parts of a screen that have changed since the page last asked, as they are sent to it."""

    parts: Updates
    version: int
    # Whether more is to come.
    is_busy: bool


class Screen:
    """What one browser tab should show, and has not yet fetched.

    A part is drawn only by the newest job that has claimed it, so a slow job cannot cover a later one's work.
    """

    def __init__(self) -> None:
        self._contents: dict[str, tuple[int, str]] = {}
        self._version, self._watched_at = 0, time.monotonic()
        self._owners: dict[str, _Job] = {}
        self._threads: dict[_Job, threading.Thread] = {}
        self._changed = threading.Condition()

    def show(self, parts: Sequence[str], draw: Drawing) -> None:
        """Draws in a thread, until it has ended or lost all its parts. An error is shown in the first."""
        with self._changed:
            self._owners |= dict.fromkeys(parts, job := _Job(parts, draw))
            # What the page has not yet fetched of them would reach it after the event that outdates it.
            self._contents = {name: kept for name, kept in self._contents.items() if name not in parts}
            self._start(job)

    def put(self, part: str, content: str) -> None:
        """Draws one part at once."""
        with self._changed:
            self._owners.pop(part, None)
            self._version = next(_versions)
            self._contents[part] = (self._version, content)
            self._changed.notify_all()

    def is_drawing(self, part: str) -> bool:
        return part in self._owners

    def changes(self, seen: int, seconds: float) -> ScreenChanges:
        """What has changed since the version `seen`. While a job runs, it waits `seconds` for a change."""
        with self._changed:
            self._watched_at = time.monotonic()
            for job in set(self._owners.values()) - set(self._threads):
                self._start(job)
            self._changed.wait_for(lambda: self._version > seen or not self._owners, seconds)
            self._changed.wait_for(lambda: not self._owners, _GATHERING_SECONDS)
            self._contents = {name: kept for name, kept in self._contents.items() if kept[0] > seen}
            parts = {name: content for name, (_, content) in self._contents.items()}
            return ScreenChanges(parts, max(self._version, seen), bool(self._owners))

    def close(self) -> list[threading.Thread]:
        """Ends the jobs. Returns their threads, which finish the step that they are in."""
        with self._changed:
            self._owners.clear()
            self._changed.notify_all()
            return list(self._threads.values())

    def _start(self, job: _Job) -> None:
        job.is_paused, self._watched_at = False, time.monotonic()
        self._threads[job] = threading.Thread(target=self._run, args=(job,), name="viewer job", daemon=True)
        self._threads[job].start()

    def _post(self, job: _Job, updates: Updates) -> bool:
        """Returns whether the job still has a part to draw."""
        with self._changed:
            if own := [name for name in updates if self._owners.get(name) is job]:
                self._version = next(_versions)
                self._contents |= {name: (self._version, updates[name]) for name in own}
                self._changed.notify_all()
            return job in self._owners.values()

    def _run(self, job: _Job) -> None:
        try:
            with closing(job.draw()) as steps:
                for updates in steps:
                    job.is_paused = time.monotonic() > self._watched_at + _UNWATCHED_SECONDS
                    if not self._post(job, updates) or job.is_paused:
                        break
        except Exception as error:
            self._post(job, {job.parts[0]: problem(explain(error))})
        finally:
            with self._changed:
                del self._threads[job]
                if not job.is_paused:
                    self._owners = {name: other for name, other in self._owners.items() if other is not job}
                self._changed.notify_all()
