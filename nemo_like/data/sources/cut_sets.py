"""A CutSet that a program hands over."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

from lhotse.lazy import LazyInfiniteApproximateMultiplexer, LazyRepeater

from nemo_like.data.cuts import Row, audio_sources, file_of, where_is
from nemo_like.data.sources.base import Source
from nemo_like.errors import InputError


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


class Cuts(Source):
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

    def locate(self, record: Row) -> Row:
        return record

    def make_cut(self, located: Row) -> Row:
        files = (file_of(str(item.source)) for item in audio_sources(located.payload) if item.type == "file")
        return Row(located.where, located.fields, located.payload, audio_path=next(files, None))
