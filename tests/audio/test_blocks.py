import av
import numpy as np
import pytest
import soundfile

from nemo_like import InputError
from nemo_like.audio import ffmpeg
from nemo_like.audio.containers import open_parts
from nemo_like.audio.io import probe_audio, read_audio, read_blocks
from nemo_like.audio.samples import to_model_audio
from tests.audio.test_media import encode
from tests.helpers import RATE, sound


def write(path, seconds=8, **options):
    if path.suffix in (".wav", ".aiff", ".ogg"):
        soundfile.write(path, sound(seconds, rate=48_000), 48_000)
        return path
    return encode(path, sound(seconds, rate=48_000), **options)


def read(path, **options):
    told = []
    return np.concatenate(list(read_blocks(path, told.append, **options))), told


@pytest.mark.parametrize("suffix", ["wav", "aiff", "ogg", "flac", "mp3", "m4a", "webm", "opus"])
def test_blocks_equal_one_read_and_a_cut_off_file_gives_what_it_has(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", **{"movflags": "faststart"} if suffix == "m4a" else {})
    for offset, duration in ((2.5, 3.0), (0.0, None)):
        samples, rate = read_audio(path, offset, duration)
        whole, told = read(path, offset=offset, duration=duration)
        np.testing.assert_allclose(whole, to_model_audio([samples], rate), atol=1e-4)
        assert told == []
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    part, [warning] = read(path)
    assert 3.5 < len(part) / RATE < 6 and "cut off" in warning and probe_audio(path).duration > 3.5
    np.testing.assert_allclose(part[: 3 * RATE], whole[: 3 * RATE], atol=1e-4)


def test_headers_that_state_no_length_are_not_taken_for_a_cut_off_file(tmp_path):
    content = bytearray(write(tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    assert read(tmp_path / "a.wav")[1] == read(write(tmp_path / "a.mp3", write_xing="0"))[1] == []


def test_damage_midway_keeps_the_times_of_what_follows(tmp_path):
    path = write(tmp_path / "a.m4a")
    whole, content = read(path)[0], bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = b"\xff" * 2000
    path.write_bytes(content)
    mended, [warning] = read(path)
    assert "damaged at 4." in warning and len(mended) == len(whole)
    assert np.corrcoef(mended[-RATE:], whole[-RATE:])[0, 1] > 0.99
    with pytest.raises(InputError, match="damaged"):
        read_audio(path)


@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100])
@pytest.mark.parametrize("seconds", [0.9, 1.41, 2.337])
@pytest.mark.parametrize(("suffix", "options"), [("mp3", {}), ("mp3", {"write_xing": "0"}), ("m4a", {})])
def test_counting_packets_gives_the_very_samples_that_decoding_does(tmp_path, suffix, options, seconds, rate):
    path = encode(tmp_path / f"a.{suffix}", sound(seconds, rate=rate), rate, **options)
    with open_parts(path) as [part], part.open() as stream:
        assert isinstance(stream, av.AudioStream) and ffmpeg.is_countable(stream)
        assert ffmpeg.count_samples(stream) == (rate, 1, read_audio(path)[0].shape[1])


def test_joined_mp3s_of_two_rates_are_decoded_to_be_measured(tmp_path):
    bare = {"write_xing": "0", "id3v2_version": "0"}
    parts = [
        encode(tmp_path / "a.mp3", sound(2, rate=r), r, **bare).read_bytes() for r in (44_100, 16_000, 44_100)
    ]
    (tmp_path / "a.mp3").write_bytes(b"".join(parts))
    assert probe_audio(tmp_path / "a.mp3").num_samples == read_audio(tmp_path / "a.mp3")[0].shape[1]


@pytest.mark.parametrize("lead", ["", "\ufeff"])
def test_a_playlist_is_not_followed(tmp_path, lead):
    other = write(tmp_path / "other.mp3", 1)
    text = f"{lead}#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(text)
    with pytest.raises(InputError, match="is a playlist"):
        read(tmp_path / "list.m3u8")
