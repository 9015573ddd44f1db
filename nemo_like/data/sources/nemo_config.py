"""The data that a NeMo training config lists: its `input_cfg`, with weights and tags, or its manifests."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from nemo_like.data.cuts import Row
from nemo_like.data.sources.base import Source, SourceSpec, parse_source
from nemo_like.data.sources.paths import expand
from nemo_like.data.sources.reading import open_source
from nemo_like.errors import InputError, first_line
from nemo_like.files import read_text

_PATH_KEYS = ("manifest_filepath", "cuts_path", "shar_path")
_TYPES = ("nemo", "nemo_tarred", "lhotse", "lhotse_shar", "group")
_SECTIONS = {"training": "train_ds", "validation": "validation_ds", "testing": "test_ds"}
_COLUMNS = {"text_field": "text", "lang_field": "language"}
# YAML's aliases and included files could otherwise list without end.
_MAX_DEPTH, _MAX_SOURCES = 8, 10_000


class NemoConfig(Source):
    """A NeMo config's data. Training weighs its `listed` sources, and other commands read them in turn."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()

    def _section(self) -> Any:
        if isinstance(content := _read(self.path), list):
            return {"input_cfg": content}
        name = _SECTIONS[self.purpose or "testing"]
        if isinstance(content, dict):
            model = content.get("model") if isinstance(content.get("model"), dict) else {}
            for section in ((model or {}).get(name), content.get(name), content):
                if isinstance(section, dict) and any(map(section.get, ("input_cfg", *_PATH_KEYS))):
                    return section
        raise InputError(
            f"{self.path} has no input_cfg, and no {name} with data. Give a NeMo config that has. "
            "A file of nemo_like's own settings goes to --config."
        )

    def prepare(self) -> None:
        own, self.listed = self.spec, list[SourceSpec]()
        leaves = list(_leaves(self._section(), self.path))
        for leaf in leaves:
            spec = parse_source(leaf, str(self.path))
            if self.detects(Path(spec.path)):
                raise InputError(f"{self.path} gives {spec.path} as a manifest. Give it as input_cfg.")
            share = spec.weight or (own.weight and 1 / len(leaves))
            self.listed.append(
                dataclasses.replace(
                    own,
                    path=spec.path,
                    tars=spec.tars,
                    name=None,
                    kind=None,
                    weight=share and share * (own.weight or 1),
                    fields=spec.fields | own.fields,
                    columns=spec.columns | own.columns,
                )
            )
        purpose = {name: getattr(self, name) for name in ("with_text", "for_training", "for_validation")}
        self._sources = [open_source(spec, **purpose) for spec in self.listed]
        self._shards = [(i, shard) for i, one in enumerate(self._sources) for shard in range(one.num_shards)]
        self.num_shards = len(self._shards)
        self.is_sequential = any(source.is_sequential for source in self._sources)

    def files(self) -> Iterable[Path]:
        return [self.path, *(path for source in self._sources for path in source.files())]

    def records(self, shard: int) -> Iterator[Row]:
        index, own = self._shards[shard]
        return (
            dataclasses.replace(row, payload=(index, row.payload))
            for row in self._sources[index].records(own)
        )

    def resolve(self, record: Row) -> Row:
        index, payload = record.payload
        return self._sources[index].resolve(dataclasses.replace(record, payload=payload))


def _read(path: Path) -> Any:
    try:
        return yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML ({first_line(error)}). Mend it.") from None


def _found(written: Any, config: Path) -> str:
    """NeMo's paths start from the working folder. One that is not there may be beside the config."""
    if not isinstance(written, str) or "${" in written or written == "???":
        raise InputError(f"{config} has {str(written)[:80]} for a path. Write one path out in full.")
    with suppress(InputError):
        expand(Path(written).expanduser(), must_exist=True)
        return written
    return str(config.parent / written)


def _members(entry: Mapping[str, Any], config: Path) -> list[Any] | None:
    """What a group lists, or None for one source."""
    if (listed := entry.get("input_cfg")) is not None:
        listed = _read(Path(_found(listed, config))) if isinstance(listed, str) else listed
        if not isinstance(listed, list) or not listed:
            raise InputError(f"{config} has an input_cfg that lists nothing. Give it a list of sources.")
        return listed
    key = next((key for key in _PATH_KEYS if entry.get(key) is not None), None)
    if key is None or not isinstance(entry[key], list):
        return None
    # Each is a path, [path] or [path, weight], and has its own tars.
    items = [item if isinstance(item, list) else [item] for item in entry[key]]
    tars = entry.get("tarred_audio_filepaths") or [None] * len(items)
    if not isinstance(tars, list) or len(tars) != len(items) or not all(items):
        raise InputError(f"{config} must list as many tarred_audio_filepaths as manifests. Correct it.")
    return [
        {key: item[0], "weight": (item[1:] or [None])[0], "tarred_audio_filepaths": own}
        for item, own in zip(items, tars, strict=True)
    ]


def _leaves(entry: Any, config: Path, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Each source's settings. A weight is its share of this entry, or None if the config gives none."""
    if not isinstance(entry, Mapping) or entry.get("type", "group") not in _TYPES or depth > _MAX_DEPTH:
        kind = entry.get("type") if isinstance(entry, Mapping) else "no type"
        raise InputError(
            f"{config} has an entry of {kind}. Use {', '.join(_TYPES)}, {_MAX_DEPTH} deep at most."
        )
    tags = entry["tags"] if isinstance(entry.get("tags"), Mapping) else {}
    columns = {
        role: entry[key] for key, role in _COLUMNS.items() if entry.get(key) not in (None, "text", "lang")
    }
    if (members := _members(entry, config)) is None:
        path, tars = next(filter(None, map(entry.get, _PATH_KEYS)), None), entry.get("tarred_audio_filepaths")
        tars = tars[0] if isinstance(tars, list) and len(tars) == 1 else tars
        found = {"path": _found(path, config), "tars": tars and str(Path(_found(tars, config)).absolute())}
        yield found | {"weight": None, "fields": tags, "columns": columns}
        return
    given = [member.get("weight") if isinstance(member, Mapping) else None for member in members]
    weights = [parse_source({"path": config, "weight": weight}).weight or 1.0 for weight in given]
    groups = [list(_leaves(member, config, depth + 1)) for member in members]
    if sum(map(len, groups)) > _MAX_SOURCES:
        raise InputError(f"{config} lists over {_MAX_SOURCES:,} sources. Join some of them.")
    is_weighted = any(given) or any(leaf["weight"] for group in groups for leaf in group)
    for weight, group in zip(weights, groups, strict=True):
        for leaf in group:
            share = weight / sum(weights) * (leaf["weight"] or 1 / len(group)) if is_weighted else None
            # As in NeMo, a group's tags are put on last.
            yield leaf | {
                "weight": share,
                "fields": {**leaf["fields"], **tags},
                "columns": columns | leaf["columns"],
            }
