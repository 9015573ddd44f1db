"""Finds what two sets of rows share, for `check` and for training.

`find_shared` compares rows by their hashes, at any scale, and is what warnings come from. `AudioIndex` opens
the files to be sure that a cut has some of another row's sound, before a row is left out or a run refused.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from lhotse import AudioSource
from lhotse.cut import Cut

from nemo_like.data.cache import digest_of
from nemo_like.data.cuts import Row, audio_sources, is_from_teacher, leaves, split_source, text_of
from nemo_like.data.loading import load_audio
from nemo_like.errors import InputError
from nemo_like.text.normalizers import basic

# `copy` is a hash of a row's audio that does not depend on the file's name. The rest are its OverlapKeys.
KINDS_SHARED = ("clip", "copy", "recording", "speaker", "sentence")
# Gives every row's hash of one of those kinds, as uint64.
Keys = Callable[[str], np.ndarray]

_SAMPLED_BYTES, _BLOCK_BYTES = 2_048, 1 << 20
# Times are rounded, so neighbouring segments may overlap by this much.
_SLACK_SECONDS = 0.05

# A path, or a file's bytes.
Audio = str | bytes


class OverlapKeys(NamedTuple):
    """What a row can share with another. Each is a 64-bit hash, and 0 if the row has none."""

    # The file, the start and the channel.
    clip: int
    recording: int
    speaker: int
    sentence: int


def overlap_keys(cut: Cut) -> OverlapKeys:
    first = next((leaf for leaf in leaves(cut) if hasattr(leaf, "recording")), cut)
    recording = str(getattr(first, "recording_id", cut.id))
    # The two sides of a call are two clips.
    channel = getattr(first, "channel", 0)
    clip = f"{_audio_name(first) or recording} {first.start:.2f} {channel if isinstance(channel, int) else 0}"
    speakers = {supervision.speaker for supervision in cut.supervisions}
    # A cut of several speakers counts as no one's.
    speaker = speakers.pop() if len(speakers) == 1 else None
    return OverlapKeys(
        hashed(clip), hashed(recording), hashed(str(speaker or "")), sentence_hash(text_of(cut) or "")
    )


def _audio_name(cut: Cut) -> str | None:
    for source in audio_sources(cut):
        if source.type == "file":
            path, span = split_source(str(source.source))
            return f"{os.path.realpath(path)} {span}" if span else os.path.realpath(path)
        if isinstance(source.source, bytes):
            # Shar gives all the cuts of a recording its id, and a start of 0.
            return hashlib.blake2b(source.source, digest_size=16).hexdigest()
    return None


def hashed(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) | 1 if text else 0


def sentence_hash(text: str) -> int:
    """The same for texts that differ only in case, punctuation and spacing."""
    return hashed(" ".join(basic(text).split()))


def find_shared(rows: Keys, others: Keys) -> dict[str, np.ndarray]:
    """For each of KINDS_SHARED and each of `rows`, the number of the first of `others` that shares it, or -1.

    A row's audio counts under one kind only, the closest. Just one column of `others` is held at a time.
    """
    found: dict[str, np.ndarray] = {}
    for kind in KINDS_SHARED:
        wanted, known = rows(kind), others(kind)
        # Not np.isin, which would sort `known`. It can be a large corpus, and `wanted` is seldom so.
        ordered = np.union1d(wanted, np.zeros(1, wanted.dtype))
        nearest = ordered.take(np.searchsorted(ordered, known), mode="clip")
        matches = np.flatnonzero((nearest == known) & (known != 0))
        keys, firsts = np.unique(known[matches], return_index=True)
        is_shared = np.isin(wanted, keys)
        if kind in ("copy", "recording"):
            is_shared &= np.all([closer < 0 for closer in found.values()], axis=0)
        found[kind] = np.full(len(wanted), -1)
        found[kind][is_shared] = matches[firsts[np.searchsorted(keys, wanted[is_shared])]]
    return found


class AudioIndex:
    """The audio of some rows, in which other cuts are looked up.

    It finds an overlapping stretch of the same file or of a copy, and the same samples in another format.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self._sample, self._digest = lru_cache(64)(sample_file), lru_cache(4_096)(_digest_file)
        self._by_file: dict[tuple[int, bytes], list[tuple[_Excerpt, str]]] = defaultdict(list)
        # By milliseconds and sentence, so that only likely copies are decoded. A row with no text has 0.
        self._by_clip: dict[tuple[int, int], list[tuple[Cut, str]]] = defaultdict(list)
        self._sentences_by_length: dict[int, set[int]] = defaultdict(set)
        self._decoded: dict[tuple[int, int], dict[bytes | None, str]] = {}
        for row in rows:
            if (cut := row.cut) is None:
                continue
            length, sentence = _milliseconds(cut), sentence_hash(text_of(cut) or "")
            self._by_clip[length, sentence].append((cut, row.where))
            self._sentences_by_length[length].add(sentence)
            for excerpt in _excerpts(cut):
                if (sample := self._sample(excerpt.audio)) is not None:
                    self._by_file[sample].append((excerpt, row.where))

    @cached_property
    def key(self) -> str:
        """A digest that changes whenever an answer of `find` could."""
        excerpts = (excerpt for listed in self._by_file.values() for excerpt, _ in listed)
        places = [(self._digest(audio), start, end, sorted(used)) for audio, start, end, used in excerpts]
        return digest_of([places, list(self._by_clip)])

    def _in_same_file(self, excerpt: "_Excerpt") -> str | None:
        sample = self._sample(excerpt.audio)
        for other, where in self._by_file.get(sample, ()) if sample else ():
            # Clips that were padded with silence have the same sample.
            if excerpt.meets(other) and (
                other.audio == excerpt.audio or self._digest(other.audio) == self._digest(excerpt.audio)
            ):
                return where
        return None

    def _with_same_samples(self, cut: Cut) -> str | None:
        length, sentences = _milliseconds(cut), {sentence_hash(text_of(cut) or ""), 0}
        lengths = (length, length - 1, length + 1)
        if is_from_teacher(cut):  # Its label need not be the true sentence.
            sentences = sentences.union(*(self._sentences_by_length.get(own, ()) for own in lengths))
        near = ((own, sentence) for own in lengths for sentence in sentences)
        keys = [key for key in near if key in self._by_clip]
        if not keys or (samples := _digest_samples(cut)) is None:
            return None
        for key in keys:
            if key not in self._decoded:
                self._decoded[key] = {_digest_samples(other): where for other, where in self._by_clip[key]}
        return next((self._decoded[key][samples] for key in keys if samples in self._decoded[key]), None)

    def find(self, cut: Cut) -> str | None:
        """The place of a row that has some of this cut's audio."""
        found = next(filter(None, map(self._in_same_file, _excerpts(cut))), None)
        return found or self._with_same_samples(cut)


class _Excerpt(NamedTuple):
    """A stretch of one audio file."""

    audio: Audio
    start: float
    end: float
    # Of the file. The two sides of a call are different speech.
    channels: frozenset[int]

    def meets(self, other: "_Excerpt") -> bool:
        shared = min(self.end, other.end) - max(self.start, other.start)
        return shared > _SLACK_SECONDS and bool(self.channels & other.channels)


def _excerpts(cut: Cut) -> list[_Excerpt]:
    """The noise that is mixed into a cut has no text, and many cuts may share it."""
    spoken = [leaf for leaf in leaves(cut) if leaf.supervisions] or leaves(cut)
    return [_excerpt(leaf, source) for leaf in spoken for source in audio_sources(leaf)]


def _excerpt(leaf: Cut, source: AudioSource) -> _Excerpt:
    used = np.atleast_1d(leaf.channel).tolist()
    channels = frozenset(place for place, channel in enumerate(source.channels) if channel in used)
    return _Excerpt(source.source, leaf.start, leaf.end, channels)


def _milliseconds(cut: Cut) -> int:
    return round(cut.duration * 1_000)


def _digest_samples(cut: Cut) -> bytes | None:
    """As 16-bit numbers, so that a copy in another lossless format has the same one."""
    try:
        samples = np.rint(load_audio(cut) * 32_768).clip(-32_768, 32_767)
    except InputError:
        return None
    return hashlib.sha256(samples.astype(np.int16).tobytes()).digest()


def sample_file(audio: Audio) -> tuple[int, bytes] | None:
    """Its size, and a digest of a few pieces. They tell most files apart without reading them whole."""
    return _digest_spans(audio, lambda size: [(size * quarter // 4, _SAMPLED_BYTES) for quarter in (1, 2, 3)])


def _digest_file(audio: Audio) -> tuple[int, bytes] | None:
    return _digest_spans(
        audio, lambda size: ((start, _BLOCK_BYTES) for start in range(0, size, _BLOCK_BYTES))
    )


def _digest_spans(
    audio: Audio, spans: Callable[[int], Iterable[tuple[int, int]]]
) -> tuple[int, bytes] | None:
    """The size of the file, and a digest of those `spans` of it. None if it cannot be read."""
    digest = hashlib.sha256()
    if isinstance(audio, bytes):
        for start, count in spans(len(audio)):
            digest.update(audio[start : start + count])
        return len(audio), digest.digest()
    path, member = split_source(audio)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb", buffering=0))
        except OSError:
            return None
        offset, size = member or (0, file.seek(0, 2))
        for start, count in spans(size):
            file.seek(offset + start)
            digest.update(file.read(min(count, size - start)))
    return size, digest.digest()


def recording_digest(cut: Cut) -> str:
    """Stands for the cut's recording, under any name, without reading all of it."""
    digest = hashlib.sha256()
    for source in audio_sources(cut):
        if source.type == "memory":
            digest.update(source.source)
        else:
            digest.update(repr(sample_file(source.source) or source.source).encode())
    return digest.hexdigest()


def digest_audio(cuts: Iterable[Cut]) -> str:
    """A digest of every byte of the cuts' files, wherever those lie."""
    files = dict.fromkeys(source.source for cut in cuts for source in audio_sources(cut))
    return digest_of([_digest_file(audio) for audio in files])
