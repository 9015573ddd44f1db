"""Lhotse's own layouts: recordings with their supervisions, Shar, and a CutSet in memory.

A manifest of cuts is read as any other JSON manifest is.
"""

import dataclasses
import hashlib
import itertools
import pickle
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lhotse.lazy import LazyInfiniteApproximateMultiplexer, LazyRepeater

from nemo_like.data.cuts import Row, audio_sources, file_of, where_is
from nemo_like.data.loading import NO_RECORDING, recording_of
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.manifest import (
    MANIFEST_SUFFIXES,
    Manifest,
    cut_audio_folders,
    first_fields,
    json_rows,
    row_from_cut,
)
from nemo_like.data.sources.paths import expand, natural_order, recipe_folders
from nemo_like.data.sources.segments import span_of
from nemo_like.data.sources.tarred import is_compressed, members_of
from nemo_like.errors import InputError

_SUPERVISION_KEYS = ("id", "recording_id", "text", "language", "speaker", "gender", "custom")
_KIND_IN_NAME = re.compile(r"recordings?|supervisions?", re.IGNORECASE)
_SHAR_NAME = re.compile(r"(?P<field>[^.]+)(?P<number>\.\d+)?\.(?P<format>jsonl|tar)(\.gz)?")


class LhotsePairs(Source):
    """A manifest of recordings and one of their supervisions. Each supervision is a row."""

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
            paths = [self._by_split[split] for split in self.choose_among_files()]
        self._pairs = list(map(_pair, paths))
        self.num_shards = len(paths)
        self.folders = recipe_folders(paths[0].absolute().parent)

    def splits(self) -> list[str]:
        return list(self._by_split)

    def files(self) -> Iterable[Path]:
        return [path for pair in self._pairs for path in pair if path is not None]

    def searched(self) -> Iterable[Path]:
        return cut_audio_folders(self._pairs[0][0], self.spec.encoding, self.folders)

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

    def make_row(self, record: Row) -> Row:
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
        return row_from_cut(record, cut, self.folders, self.spec.allow_commands)


def _kind(path: Path) -> str | None:
    """Whether the file holds recordings or supervisions. None if it holds neither."""
    fields = first_fields(path) if path.suffix.lower() in MANIFEST_SUFFIXES else {}
    if "audio_filepath" in fields or "type" in fields:
        return None
    if {"sources", "sampling_rate"} <= fields.keys():
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration"} <= fields.keys() else None


def _named_manifests(folder: Path, kind: str) -> list[Path]:
    paths = (path for path in folder.glob("[!.]*") if kind[:-1] in path.name.lower())
    return sorted(path for path in paths if _kind(path) == kind)


def _set_name(path: Path) -> str:
    """Recipes write corpus_recordings_dev.jsonl.gz and corpus_supervisions_dev.jsonl.gz. This is dev."""
    stem = re.sub(r"(\.jsonl?|\.gz)+$", "", path.name, flags=re.IGNORECASE)
    parts = [part.strip("_-.") for part in _KIND_IN_NAME.split(stem, maxsplit=1)]
    return parts[-1] or parts[0]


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


def _partner(path: Path, kind: str) -> Path | None:
    """The manifest of `kind` whose name differs only by that word."""

    def bare(manifest: Path) -> str:
        return _KIND_IN_NAME.sub("", manifest.name.lower().partition(".json")[0])

    return next((other for other in _named_manifests(path.parent, kind) if bare(other) == bare(path)), None)


def _cut(recording: dict[str, Any], supervision: dict[str, Any] | None) -> dict[str, Any]:
    """The cut of one supervision, or of the whole recording, as Lhotse writes it."""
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


class Shar(Source):
    """Lhotse Shar: cuts.000000.jsonl.gz with its audio in recording.000000.tar, and so on."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        if path.is_dir():
            return any({"cuts", "recording"} <= files.keys() for files in _shar_shards(path).values())
        if not path.name.startswith(("cuts.", "recording.")):
            return False
        first = expand(path)[0]
        return any(
            "recording" in files and first in files.values() for files in _shar_shards(first.parent).values()
        )

    def prepare(self) -> None:
        if self.path.is_dir():
            self._shards = list(_shar_shards(self.path).values())
        else:
            given = expand(self.path)
            chosen = set(given)
            self._shards = [
                files for files in _shar_shards(given[0].parent).values() if chosen & set(files.values())
            ]
        if not self._shards:
            raise InputError(f"{self.path} has no cuts.000000.jsonl.gz or the like. Give a Shar folder.")
        self.num_shards = len(self._shards)
        self.is_sequential = any(
            is_compressed(files["recording"]) for files in self._shards if "recording" in files
        )

    def files(self) -> Iterable[Path]:
        return [path for files in self._shards for path in files.values()]

    def _cuts(self, files: dict[str, Path]) -> Iterator[Row]:
        """A shard's cuts, with the fields that files of their own hold put back."""
        extras = {
            (str(row.fields.get("cut_id")), field): row.fields[field]
            for field, path in files.items()
            if field not in ("cuts", "recording")
            for row in json_rows(path)
            if field in row.fields
        }
        for row in json_rows(files["cuts"]):
            name = str(row.fields.get("id"))
            if own := {field: extras[name, field] for field in files if (name, field) in extras}:
                row.fields["custom"] = (row.fields.get("custom") or {}) | own
            yield row

    def records(self, shard: int) -> Iterator[Row]:
        """The payload is the tar's member: its place or its bytes."""
        files = self._shards[shard]
        if "cuts" not in files:
            tar = str(files["recording"])
            yield Row(tar, problem="this shard's list of cuts is missing. Restore it.", audio_path=tar)
            return
        expected = files["cuts"].name.replace("cuts", "recording").partition(".jsonl")[0] + ".tar"
        tar = str(files.get("recording") or files["cuts"].with_name(expected))
        try:
            yield from _with_members(self._cuts(files), tar)
        except InputError as error:
            problem = InputError(f"the shard is damaged: {error}", "unreadable_audio")
            yield Row(str(files["cuts"]), audio_path=tar).with_problem(problem)

    def make_row(self, record: Row) -> Row:
        stored, custom = record.fields.get("recording"), record.fields.get("custom") or {}
        if not isinstance(stored, dict) or not isinstance(custom, dict):
            raise InputError("it is not a valid Lhotse cut with a recording. Write it again with Lhotse.")
        found = recording_of(record.payload, has_duration=True)
        # The stored audio is only the cut's own channels, and Opus may have changed its rate.
        channels = stored.get("channel_ids") or found.sources[0].channels
        source = {"type": found.sources[0].type, "channels": channels, "source": record.payload}
        recording = {"id": stored.get("id"), "sources": [source], "sampling_rate": found.sampling_rate}
        recording |= {"num_samples": found.num_samples, "duration": found.duration}
        cut = {name: value for name, value in record.fields.items() if name != "features"}
        cut |= {"recording": recording, "custom": {k: v for k, v in custom.items() if not _is_stored(v)}}
        return row_from_cut(record, cut, self.folders, allow_commands=False)


def _shar_shards(folder: Path) -> dict[str, dict[str, Path]]:
    """Each shard's cuts, audio and plain fields, by the number in their names."""
    shards: dict[str, dict[str, Path]] = {}
    for path in sorted([*folder.glob("*.jsonl*"), *folder.glob("recording.*")], key=natural_order):
        name = _SHAR_NAME.fullmatch(path.name)
        if name and (name["format"] == "tar") == (name["field"] == "recording"):
            shards.setdefault(name["number"] or "", {})[name["field"]] = path
    return {number: files for number, files in shards.items() if files.keys() & {"cuts", "recording"}}


def _with_members(cuts: Iterable[Row], tar: str) -> Iterator[Row]:
    """Pairs each cut with its audio. Damage to the tar costs only the cuts from there on."""
    # Each cut's audio is followed by its description, which the cut repeats.
    members = itertools.islice(members_of(Path(tar)), 0, None, 2)
    damage: InputError | None = None
    for listed in cuts:
        row = dataclasses.replace(listed, audio_path=tar)
        try:
            name, member = next(members)
        except StopIteration:
            message = f"the shard {tar} ends before this cut's audio. Copy it again."
            damage = damage or InputError(message, "missing_audio")
        except InputError as error:
            damage = error
        if row.problem is not None:
            yield row
        elif damage is not None:
            yield row.with_problem(damage)
        elif name.rpartition(".")[0] != str(row.fields.get("id")).removeprefix("./"):
            message = f"the shard {tar} has {name} in this cut's place. Write both files again."
            yield row.with_problem(InputError(message))
        elif name.endswith(".nodata"):
            yield row.with_problem(InputError(NO_RECORDING, "missing_audio"))
        else:
            yield dataclasses.replace(row, payload=member)
    if damage is None and next(members, None) is not None:
        raise InputError(f"{tar} holds more audio than it has cuts. Write both files again.")


def _is_stored(value: object) -> bool:
    """Arrays and further recordings are in tars of their own, which training has no use for."""
    return isinstance(value, dict) and bool(value.keys() & {"sources", "storage_type", "array"})


class CutSetSource(Source):
    """A CutSet that a program hands over."""

    def prepare(self) -> None:
        if _is_endless(self.spec.path):
            raise InputError(
                f"The CutSet {self.spec.label} never ends, so it cannot be read. Give it without repeat() or "
                "infinite_mux(): training repeats its data itself, and mixes a list of sources by weight."
            )

    def files(self) -> list[Any]:
        return []

    def fingerprint(self) -> list[Any]:
        digest = hashlib.sha256()
        for record in self.records(0):
            digest.update(pickle.dumps(record.payload))
        return [*super().fingerprint(), digest.hexdigest()]

    def records(self, shard: int) -> Iterator[Row]:
        cuts: Any = self.spec.path
        return (Row(where_is(cut), {"id": cut.id}, payload=cut) for cut in cuts)

    def make_row(self, record: Row) -> Row:
        files = (file_of(str(item.source)) for item in audio_sources(record.payload) if item.type == "file")
        return Row(record.where, record.fields, record.payload, audio_path=next(files, None))


def _is_endless(cuts: Any) -> bool:
    """A lazy CutSet is a tree of Lhotse's iterators, each of which holds those that it reads."""
    if isinstance(cuts, LazyInfiniteApproximateMultiplexer):
        return True
    if isinstance(cuts, LazyRepeater) and cuts.times is None:
        return True
    held = getattr(cuts, "__dict__", {})
    inner = [
        *held.get("iterators", ()),
        *(held[name] for name in ("cuts", "iterator", "source") if name in held),
    ]
    return (all if held.get("stop_early") else any)(map(_is_endless, inner))
