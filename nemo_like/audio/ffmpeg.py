"""Decodes and measures an audio stream through PyAV, keeping times true across gaps and damage."""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer

# Lossy decoders need some audio before a seek point to settle.
_PREROLL_SECONDS = 1.0
# Codecs whose packets all hold as many samples, but for the few at each end that a decoder trims.
_COUNTABLE = {("mp3", "mp3float"), ("mp3", "mp3"), ("mov", "aac")}
_EDGE_PACKETS = 8
_MAX_LOST_SECONDS = 1.0
# Smaller differences are rounding and jitter. A longer jump, or one back, is a clock that was set anew.
_MIN_JUMP_SECONDS, MAX_JUMP_SECONDS, _MAX_OVERLAP_SECONDS = 0.05, 3 * 3600.0, 0.5
_MAX_BYTES_BETWEEN_PACKETS, _MAX_PACKET_SECONDS = 512, 0.15
_ID3_HEADER = re.compile(rb"ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.DOTALL)

_OnDamage = Callable[[], None]


def decode(
    stream: av.AudioStream, offset: float = 0.0, on_damage: _OnDamage | None = None
) -> Iterator[tuple[int, np.ndarray, int]]:
    """Yields the first sample's index, samples (channels, time) and the rate, from before `offset` on.

    A jump forward in the packets' times becomes silence, so that later times stay true. With `on_damage`, so
    does a damaged packet, which is reported. Where times go back, the sound simply goes on.
    """
    frames, start = _frames_from(stream, offset, on_damage)
    resampler, last_kind, position, rate, num_channels = None, None, 0, 0, 0
    # How far the packets' clock is ahead of ours.
    shift = None
    for frame, following in itertools.pairwise(itertools.chain(frames, [0.0])):
        missing = frame if isinstance(frame, float) else 0.0
        if not isinstance(frame, float) and resampler is None:
            rate, layout, num_channels = frame.sample_rate, frame.layout, frame.layout.nb_channels
            position = round(start * rate)
        time, next_time = _seconds(stream, frame), _seconds(stream, following)
        # A time that the next packet goes back on is a slip.
        if time is not None and (next_time is None or next_time >= time):
            jump = time - position / rate - (shift or 0.0)
            if shift is None or not -_MAX_OVERLAP_SECONDS < jump < MAX_JUMP_SECONDS:
                shift = time - position / rate
            elif jump > _MIN_JUMP_SECONDS:
                missing = jump
        for num_left in range(round(missing * rate), 0, -(rate or 1)):
            yield position, np.zeros((num_channels, min(num_left, rate)), dtype=np.float32), rate
            position += min(num_left, rate)
        if isinstance(frame, float):
            continue
        # Joined files can change rate or channels midway, and a resampler takes one kind of frame.
        kind = (frame.sample_rate, frame.layout.name, frame.format.name)
        if resampler is None or kind != last_kind:
            resampler, last_kind = av.AudioResampler(format="flt", layout=layout, rate=rate), kind
        for converted in resampler.resample(frame):
            # Interleaved, because PyAV mishandles planar frames of eight channels or more.
            yield position, converted.to_ndarray().reshape(converted.samples, -1).T, rate
            position += converted.samples


def count_samples(stream: av.AudioStream) -> tuple[int, int, int] | None:
    """The rate, channels and samples that `decode` would give, decoding only the ends. None if unsure."""
    if not stream.codec_context or (_format_of(stream), stream.codec_context.name) not in _COUNTABLE:
        return None
    packets = (packet for packet in _container(stream).demux(stream) if packet.size)
    tail: deque[av.Packet] = deque()
    try:
        frames = [f for packet in itertools.islice(packets, _EDGE_PACKETS) for f in stream.decode(packet)]
        if not frames or not stream.time_base:
            return None
        rate, size, num_between = frames[0].sample_rate, frames[-1].samples, 0
        duration = size / (rate * stream.time_base)
        for packet in packets:
            tail.append(packet)
            if len(tail) > _EDGE_PACKETS:
                passed = tail.popleft()
                if passed.duration != duration or passed.is_discard or passed.is_corrupt:
                    return None
                num_between += 1
        frames += [frame for last in (*tail, None) for frame in stream.decode(last)]
    except av.FFmpegError:
        return None
    if any(frame.sample_rate != rate or frame.samples > size for frame in frames):
        return None
    count = sum(frame.samples for frame in frames) + num_between * size
    span = (_seconds(stream, frames[-1]) or 0.0) - (_seconds(stream, frames[0]) or 0.0)
    has_jump = span - (count - frames[-1].samples) / rate > _MIN_JUMP_SECONDS
    return None if has_jump else (rate, frames[0].layout.nb_channels, count)


def estimate(stream: av.AudioStream, max_seconds: float) -> tuple[int, int, float]:
    """The rate, the channels, and about how long `decode` would go on, from the packets' times alone."""
    if not stream.codec_context or not stream.time_base:
        return 0, 0, 0.0
    # In the stream's own units, since fractions are slow.
    most, longest_jump = (float(seconds / stream.time_base) for seconds in (max_seconds, MAX_JUMP_SECONDS))
    total, reached = 0, None
    with suppress(av.FFmpegError):  # Damage is reported when it is read.
        for packet in _container(stream).demux(stream):
            jump = 0 if packet.pts is None or reached is None else packet.pts - reached
            total += (packet.duration or 0) + (jump if -(packet.duration or 0) < jump < longest_jump else 0)
            reached = None if packet.pts is None else packet.pts + (packet.duration or 0)
            if total > most:
                break
    return stream.sample_rate, stream.channels, float(total * stream.time_base)


def stated_seconds(stream: av.AudioStream) -> float:
    """The length in the header. 0 where FFmpeg only guesses, as from the bit rate of an MP3 that has none."""
    kind, container, time_base = _format_of(stream), _container(stream), stream.time_base or 0
    if kind in ("mov", "flac", "nistsphere") or (kind == "mp3" and stream.start_time):
        return float((stream.duration or 0) * time_base)
    start = float((stream.start_time or 0) * time_base)
    if end := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3]) - start
    # A video's sound may end before its picture does.
    if kind == "matroska" and container.duration and len(container.streams) == 1:
        return container.duration / av.time_base - start
    return 0.0


def _format_of(stream: av.AudioStream) -> str:
    return stream.container.format.name.split(",")[0]


def _container(stream: av.AudioStream) -> InputContainer:
    assert isinstance(stream.container, InputContainer)
    return stream.container


def _packets(stream: av.AudioStream, on_damage: _OnDamage | None) -> Iterator[av.Packet]:
    if _format_of(stream) != "matroska":
        yield from _container(stream).demux(stream)
        return
    # Matroska's reader passes over damage in silence. Unlike a pause in recording, that skips bytes too.
    position, reached, has_skipped, last_time = 0, 0, False, None
    for packet in _container(stream).demux():
        if packet.pos is not None:
            has_skipped = has_skipped or packet.pos - reached > _MAX_BYTES_BETWEEN_PACKETS
            # The packets of one block have the same position.
            position, reached = packet.pos, (reached if packet.pos == position else packet.pos) + packet.size
        if packet.stream.index == stream.index:
            time = None if packet.pts is None else float(packet.pts * packet.time_base)
            is_late = time is not None and last_time is not None and time - last_time > _MAX_PACKET_SECONDS
            if has_skipped and is_late and on_damage is not None:
                on_damage()
            has_skipped, last_time = False, time
            yield packet


def _tag_bytes(packet: av.Packet) -> int:
    """How many bytes from this packet on are the tags that lie between joined MP3s."""
    content = bytes(packet)
    if (tag := _ID3_HEADER.search(content)) is not None:
        return tag.end() + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1])))
    return packet.size if content.startswith((b"TAG", b"APETAGEX")) else 0


def _frames(
    stream: av.AudioStream, on_damage: _OnDamage | None, *, has_sought: bool = False
) -> Iterator[av.AudioFrame | float]:
    """The decoded frames. In place of a packet that did not decode comes its length in seconds."""
    has_sound, failure, num_tag_bytes = False, None, 0
    try:
        for packet in _packets(stream, on_damage):
            is_tag, num_tag_bytes = num_tag_bytes > 0, num_tag_bytes - packet.size
            try:
                frames = stream.decode(packet)
            except av.FFmpegError as error:
                failure = error
                if not is_tag and (count := _tag_bytes(packet)):
                    is_tag, num_tag_bytes = True, count - packet.size
                # A seek can land amid a packet.
                if not is_tag and (has_sound or not has_sought):
                    if on_damage is None:
                        raise
                    on_damage()
                yield min(float((packet.duration or 0) * (stream.time_base or 0)), _MAX_LOST_SECONDS)
                continue
            has_sound = has_sound or bool(frames)
            yield from frames
    except av.FFmpegError:
        if on_damage is None or not has_sound:
            raise
        on_damage()
    if failure is not None and not has_sound:
        raise failure


def _seconds(stream: av.AudioStream, frame: av.AudioFrame | float | None) -> float | None:
    """A frame's time from the start of the stream, if it has one."""
    if not isinstance(frame, av.AudioFrame) or frame.pts is None or not stream.time_base:
        return None
    return float((frame.pts - (stream.start_time or 0)) * stream.time_base)


def _frames_from(
    stream: av.AudioStream, offset: float, on_damage: _OnDamage | None
) -> tuple[Iterator[av.AudioFrame | float], float]:
    """The frames from `offset` or before, and the second at which they start."""
    if offset > _PREROLL_SECONDS and stream.time_base:
        origin, container = stream.start_time or 0, _container(stream)
        # A seek can land late, beyond a jump in the times or in a container with no index.
        lead = _PREROLL_SECONDS
        while True:
            container.seek(origin + int(max(offset - lead, -1.0) / stream.time_base), stream=stream)
            frames = _frames(stream, on_damage, has_sought=True)
            first = next((frame for frame in frames if not isinstance(frame, float)), None)
            start = _seconds(stream, first) or 0.0
            if lead > offset or (first is not None and start <= offset):
                return itertools.chain([first] if first else [], frames), start
            lead *= 4
    return _frames(stream, on_damage), 0.0
