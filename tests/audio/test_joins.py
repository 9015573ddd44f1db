"""Files that were joined end to end, and packet times that jump."""

import io
import os
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from nemo_like.audio import joins
from nemo_like.audio.io import probe_audio, read_audio, why_cut_off
from nemo_like.audio.samples import to_model_audio
from tests.audio.helpers import load, pitches, read, tone
from tests.helpers import RATE

CODECS = {
    **dict.fromkeys(["mkv", "mp4", "m4a", "ts", "flv", "aac"], "aac"),
    **dict.fromkeys(["webm", "opus"], "libopus"),
    "mp3": "libmp3lame",
    "mpg": "mp2",
    "mka": "flac",
}


def saved(path, samples, rate=48_000, jumps=(), **options):
    """`jumps` are pairs: the second of the sound at which its times jump, and by how much."""
    if (codec := CODECS.get(path.suffix[1:])) is None:
        soundfile.write(path, samples, rate)
        return path
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if packet.pts is not None:
                late = sum(jump for place, jump in jumps if packet.pts * packet.time_base >= place)
                packet.pts = packet.dts = packet.pts + round(late / packet.time_base)
            container.mux(packet)
    return path


def assert_heard(path, expected):
    """Whole and from each second on, by both readers, and with no word of a fault."""
    samples, rate = read_audio(path)
    info = probe_audio(path)
    assert (info.num_channels, info.num_samples, info.sample_rate) == (*samples.shape, rate)
    whole, told = read(path)
    assert pitches(whole) == pitches(load(path)) == expected and told == []
    np.testing.assert_allclose(whole, to_model_audio([samples], rate), atol=1e-4)
    for offset in range(1, len(expected) - 1):
        part, told = read(path, offset=offset, duration=2)
        assert pitches(part) == expected[offset : offset + 2] and told == [], offset
        samples, rate = read_audio(path, offset, 1.9)
        assert samples.shape[1] == round(1.9 * rate) and pitches(samples[0], rate) == pitches(part), offset
    with path.open("rb") as file:
        assert why_cut_off(file, info.duration) is None
    assert probe_audio(io.BytesIO(path.read_bytes())) == info


@pytest.mark.parametrize("suffix", ["mkv", "mka", "mp4", "webm", "ts", "flv", "mpg", "opus"])
def test_a_jump_in_packet_times_is_silence(tmp_path, suffix):
    samples = np.concatenate([tone(300, 2), tone(500, 2), tone(700, 2)])
    # An Ogg has one time for each page, and MPEG streams one for several packets.
    options = {"page_duration": "20000", "pes_payload_size": "0", "packetsize": "400"}
    path = saved(tmp_path / f"a.{suffix}", samples, jumps=[(2, 3), (4, 1)], **options)
    assert_heard(path, [300, 300, 0, 0, 0, 500, 500, 0, 700, 700])


def test_many_small_jumps_add_up(tmp_path):
    jumps = [(0.1 * n, 0.025) for n in range(1, 41)]
    path = saved(tmp_path / "a.webm", np.concatenate([tone(300, 4), tone(500, 1)]), jumps=jumps)
    assert probe_audio(path).duration == pytest.approx(6, abs=0.06)


def test_a_jump_beside_the_end_of_an_mp4_is_measured(tmp_path):
    path = saved(tmp_path / "a.m4a", tone(300, 2), jumps=[(0.05, 3)])
    assert probe_audio(path).num_samples == read_audio(path)[0].shape[1] > 4.9 * 48_000


def test_damage_in_matroska_is_not_taken_for_a_pause(tmp_path):
    path = saved(tmp_path / "a.mkv", tone(300, 8), cluster_time_limit="1000")
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4000] = bytes(4000)
    path.write_bytes(content)
    samples, [warning] = read(path)
    assert "damaged at" in warning and len(samples) / RATE == pytest.approx(8, abs=0.1)


def joined(path, sounds):
    path.write_bytes(b"".join([saved(path, samples, rate).read_bytes() for samples, rate in sounds]))
    return path


@pytest.mark.parametrize(
    "suffix", ["wav", "rf64", "aiff", "flac", "ogg", "opus", "webm", "mkv", "m4a", "mp3", "aac", "ts"]
)
def test_files_joined_end_to_end_are_read_to_the_end(tmp_path, suffix):
    path = joined(tmp_path / f"a.{suffix}", [(tone(pitch, 2), 48_000) for pitch in (300, 500, 700)])
    assert_heard(path, [300, 300, 500, 500, 700, 700])


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg"])
def test_parts_may_differ_in_rate_and_channels_or_be_copies(tmp_path, suffix):
    stereo = np.stack([tone(500, 2, 44_100)] * 2, axis=1)
    path = joined(tmp_path / f"a.{suffix}", [(tone(300, 2, 8_000), 8_000), (stereo, 44_100)])
    assert_heard(path, [300, 300, 500, 500])
    path.write_bytes(2 * saved(path, tone(300, 1, 8_000), 8_000).read_bytes())
    assert_heard(path, [300, 300])


@pytest.mark.parametrize("tag", [b"", b"TAG" + bytes(125)])
@pytest.mark.parametrize("rates", [(8_000, 48_000), (48_000, 8_000)])
def test_joined_mp3s_with_tags_and_other_bit_rates(tmp_path, rates, tag):
    path, options = tmp_path / "a.mp3", {"id3v2_version": "0"} if tag else {}
    parts = [saved(path, tone(300, 3, rate), rate, **options).read_bytes() + tag for rate in rates]
    path.write_bytes(b"".join(parts))
    assert_heard(path, [300] * 6)


def test_a_part_that_is_cut_off_is_told_of(tmp_path):
    path = joined(tmp_path / "a.wav", [(tone(300, 2), 48_000), (tone(500, 4), 48_000)])
    path.write_bytes(path.read_bytes()[: -2 * 2 * 48_000])
    samples, [warning] = read(path)
    assert pitches(samples) == [300, 300, 500, 500] and "cut off at 4.0 s" in warning
    with path.open("rb") as file:
        assert "part 2 of the 2" in why_cut_off(file, 4.0)


def test_samples_beyond_a_wavs_stated_size_are_read_and_tags_are_not(tmp_path):
    path = saved(tmp_path / "a.wav", tone(300, 2))
    first = path.read_bytes()
    path.write_bytes(first + (tone(500, 2) * 32_767).astype("<i2").tobytes())
    assert_heard(path, [300, 300, 500, 500])
    for tag in (b"LIST" + (90_000).to_bytes(4, "little"), b"ID3\x03\0\0\0\0"):
        path.write_bytes(first + tag + bytes(90_000))
        assert probe_audio(path).duration == 2


@pytest.mark.parametrize("suffix", ["wav", "opus", "ogg"])
def test_joined_files_are_read_from_a_pipe(tmp_path, suffix):
    content = joined(tmp_path / f"a.{suffix}", [(tone(p, 2), 48_000) for p in (300, 500)]).read_bytes()
    reading, writing = os.pipe()

    def write():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(content)

    threading.Thread(target=write, daemon=True).start()
    with os.fdopen(reading, "rb") as pipe:
        samples, told = read(pipe)
    assert pitches(samples) == [300, 300, 500, 500] and told == []


@pytest.mark.parametrize("suffix", ["wav", "flac", "mkv"])
def test_an_ordinary_file_is_not_searched(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(joins, "_searched_starts", None)
    assert probe_audio(saved(tmp_path / f"a.{suffix}", tone(300, 3))).duration == pytest.approx(3, abs=0.05)
