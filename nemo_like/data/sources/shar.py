"""Lhotse Shar: cuts.000000.jsonl.gz with its audio in recording.000000.tar, and so on."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nemo_like.data.cuts import Row
from nemo_like.data.sources import lhotse_cuts
from nemo_like.data.sources.archives import is_compressed, members_of
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.json_rows import json_rows
from nemo_like.data.sources.paths import expand, natural_order
from nemo_like.data.sources.probing import recording_of
from nemo_like.errors import InputError

_NAME = re.compile(r"(?P<field>[^.]+)(?P<number>\.\d+)?\.(?P<format>jsonl|tar)(\.gz)?")


def _shards(folder: Path) -> dict[str, dict[str, Path]]:
    """Each shard's cuts, audio and plain fields, by the number in their names."""
    shards: dict[str, dict[str, Path]] = {}
    for path in sorted([*folder.glob("*.jsonl*"), *folder.glob("recording.*")], key=natural_order):
        name = _NAME.fullmatch(path.name)
        if name and (name["format"] == "tar") == (name["field"] == "recording"):
            shards.setdefault(name["number"] or "", {})[name["field"]] = path
    return {number: files for number, files in shards.items() if files.keys() & {"cuts", "recording"}}


def _is_stored(value: object) -> bool:
    """Arrays and further recordings are in tars of their own, which training has no use for."""
    return isinstance(value, dict) and bool(value.keys() & {"sources", "storage_type", "array"})


class Shar(Source):
    @classmethod
    def detects(cls, path: Path) -> bool:
        if path.is_dir():
            return any({"cuts", "recording"} <= files.keys() for files in _shards(path).values())
        if not path.name.startswith(("cuts.", "recording.")):
            return False
        first = expand(path)[0]
        return any(
            "recording" in files and first in files.values() for files in _shards(first.parent).values()
        )

    def prepare(self) -> None:
        if self.path.is_dir():
            self._shards = list(_shards(self.path).values())
        else:
            given = expand(self.path)
            chosen = set(given)
            self._shards = [
                files for files in _shards(given[0].parent).values() if chosen & set(files.values())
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
        """The payload is the member."""
        files = self._shards[shard]
        if "cuts" not in files:
            tar = str(files["recording"])
            yield Row(tar, problem="this shard's list of cuts is missing. Restore it.", audio_path=tar)
            return
        expected = files["cuts"].name.replace("cuts", "recording").partition(".jsonl")[0] + ".tar"
        tar = str(files.get("recording") or files["cuts"].with_name(expected))
        # Each cut's audio is followed by its description, which the cut repeats.
        members = itertools.islice(members_of(Path(tar)), 0, None, 2)
        damage: InputError | None = None
        try:
            for row in self._cuts(files):
                try:
                    name, member = next(members)
                except StopIteration:
                    damage = damage or InputError(
                        f"the shard {tar} ends before this cut's audio. Copy it again.", kind="missing_audio"
                    )
                except InputError as error:
                    damage = error
                problem, kind = (
                    (row.problem, None) if row.problem or not damage else (str(damage), damage.kind)
                )
                if problem is None and name.rpartition(".")[0] != str(row.fields.get("id")).removeprefix(
                    "./"
                ):
                    problem = f"the shard {tar} has {name} in this cut's place. Write both files again."
                elif problem is None and name.endswith(".nodata"):
                    problem = "the cut has no recording. Stored features cannot be used, so attach its audio."
                    kind = "missing_audio"
                yield Row(
                    row.where,
                    row.fields,
                    None,
                    problem,
                    audio_path=tar,
                    payload=None if problem else member,
                    problem_kind=kind,
                )
            if damage is None and next(members, None) is not None:
                raise InputError(f"{tar} holds more audio than it has cuts. Write both files again.")
        except InputError as error:
            yield Row(
                str(files["cuts"]),
                problem=f"the shard is damaged: {error}",
                audio_path=tar,
                problem_kind="unreadable_audio",
            )

    def locate(self, record: Row) -> Row:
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
        return lhotse_cuts.locate(record, cut, self.folders)

    def make_cut(self, located: Row) -> Row:
        return lhotse_cuts.make_cut(located)
