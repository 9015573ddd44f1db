"""Lhotse's recordings with their supervisions. Each supervision is a row."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row
from nemo_like.data.sources import lhotse_cuts
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.json_rows import first_fields, json_rows
from nemo_like.data.sources.manifest import MANIFEST_SUFFIXES, Manifest
from nemo_like.data.sources.paths import audio_folders, recipe_folders
from nemo_like.data.sources.segments import NUM_ROWS_SAMPLED
from nemo_like.data.sources.utterances import span_of
from nemo_like.errors import InputError

_SUPERVISION_KEYS = ("id", "recording_id", "text", "language", "speaker", "gender", "custom")
_KIND_IN_NAME = re.compile(r"recordings?|supervisions?", re.IGNORECASE)


def _kind(path: Path) -> str | None:
    fields = first_fields(path) if path.suffix.lower() in MANIFEST_SUFFIXES else {}
    if "audio_filepath" in fields or "type" in fields:
        return None
    if {"sources", "sampling_rate"} <= fields.keys():
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration"} <= fields.keys() else None


def _set_name(path: Path) -> str:
    """Recipes write corpus_recordings_dev.jsonl.gz and corpus_supervisions_dev.jsonl.gz. This is dev."""
    stem = re.sub(r"(\.jsonl?|\.gz)+$", "", path.name, flags=re.IGNORECASE)
    parts = [part.strip("_-.") for part in _KIND_IN_NAME.split(stem, maxsplit=1)]
    return parts[-1] or parts[0]


def _named_manifests(folder: Path, kind: str) -> list[Path]:
    paths = (path for path in folder.glob("[!.]*") if kind[:-1] in path.name.lower())
    return sorted(path for path in paths if _kind(path) == kind)


def _partner(path: Path, kind: str) -> Path | None:
    """The manifest of `kind` whose name differs only by that word."""
    bare = _KIND_IN_NAME.sub("", path.name.lower().partition(".json")[0])
    others = _named_manifests(path.parent, kind)
    return next(
        (
            other
            for other in others
            if _KIND_IN_NAME.sub("", other.name.lower().partition(".json")[0]) == bare
        ),
        None,
    )


def _pair(path: Path) -> tuple[Path, Path | None]:
    """The recordings and the supervisions, from either."""
    if _kind(path) != "supervisions":
        return path, _partner(path, "supervisions")
    if (recordings := _partner(path, "recordings")) is None:
        raise InputError(
            f"{path} holds Lhotse supervisions, and their recordings are not beside it. Name the two "
            "alike, as in recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
        )
    return recordings, path


def _cut(recording: dict[str, Any], supervision: dict[str, Any] | None) -> dict[str, Any]:
    channels = [channel for source in recording["sources"] for channel in source["channels"]]
    cut = {"id": recording["id"], "start": 0, "duration": recording["duration"], "supervisions": []}
    channel = channels
    if supervision is not None:
        times = {"offset": supervision["start"], "duration": supervision["duration"]}
        start, duration = span_of(times, f"the recording {recording['id']}", float(recording["duration"]))
        channel = supervision.get("channel", 0)
        channel = channel if isinstance(channel, list) else [channel]
        if not set(channel) <= set(channels):
            raise InputError(f"it is on channel {channel}, and its recording has {channels}. Correct that.")
        kept = {key: supervision[key] for key in _SUPERVISION_KEYS if key in supervision}
        own = kept | {"start": 0.0, "duration": duration, "channel": channel if channel[1:] else channel[0]}
        cut = {"id": supervision["id"], "start": start, "duration": duration, "supervisions": [own]}
    kind = (
        {"type": "MultiCut", "channel": channel}
        if channel[1:]
        else {"type": "MonoCut", "channel": channel[0]}
    )
    return cut | kind | {"recording": recording}


class LhotsePairs(Source):
    @classmethod
    def detects(cls, path: Path) -> bool:
        if path.is_dir():
            return bool(_named_manifests(path, "recordings"))
        return Manifest.detects(path) and _kind(path) is not None

    def prepare(self) -> None:
        paths, self._by_split = [self.path], {}
        if self.path.is_dir():
            found = _named_manifests(self.path, "recordings")
            is_clear = len({_set_name(file) for file in found}) == len(found)
            self._by_split = {(is_clear and _set_name(file)) or file.name: file for file in found}
            paths = [self._by_split[split] for split in self.chosen_splits()]
        self._pairs = list(map(_pair, paths))
        self.num_shards = len(paths)
        self.folders = recipe_folders(paths[0].absolute().parent)

    def splits(self) -> list[str]:
        return list(self._by_split)

    def files(self) -> Iterable[Path]:
        return [path for pair in self._pairs for path in pair if path is not None]

    def searched(self) -> Iterable[Path]:
        rows = itertools.islice(json_rows(self._pairs[0][0], self.spec.encoding), NUM_ROWS_SAMPLED)
        return audio_folders(lhotse_cuts.written_paths(rows), self.folders)

    def records(self, shard: int) -> Iterator[Row]:
        """The payload is the recording, and whether the row is a supervision of it."""
        listing, supervisions = self._pairs[shard]
        rows = json_rows(listing, self.spec.encoding)
        if supervisions is None:
            for row in rows:
                yield Row(row.where, row.fields, problem=row.problem, payload=(row.fields, False))
            return
        recordings = {}
        for row in rows:
            if row.problem is not None:
                yield row
            recordings[str(row.fields.get("id"))] = row.fields
        for row in json_rows(supervisions, self.spec.encoding):
            name, problem, kind = str(row.fields.get("recording_id")), row.problem, None
            if problem is None and not recordings.get(name):
                problem = f"{listing.name} has no recording {name}. Add it, or remove the row."
                kind = "missing_audio"
            payload = (recordings.get(name), True)
            yield Row(row.where, row.fields, problem=problem, payload=payload, problem_kind=kind)

    def locate(self, record: Row) -> Row:
        recording, is_supervision = record.payload
        try:
            cut = _cut(recording, record.fields if is_supervision else None)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"it or its recording is not valid ({cause}). Write it again with Lhotse."
            ) from None
        return lhotse_cuts.locate(record, cut, self.folders, allow_commands=self.spec.allow_commands)

    def make_cut(self, located: Row) -> Row:
        return lhotse_cuts.make_cut(located)
