import numpy as np
import pytest
from starlette.requests import Request

from nemo_like.viewer.media import MediaCache, draw_waveform, spectrogram_image


def fetch(media, link, *headers):
    name = link.removeprefix("media/")
    return media.serve(Request({"type": "http", "path_params": {"name": name}, "headers": headers}))


def silence(media, num_samples):
    return media.sound(np.zeros((1, num_samples), np.float32), 16_000)


def test_what_was_used_longest_ago_is_forgotten_and_the_newest_stays_whatever_its_size():
    media, links = MediaCache(max_bytes=10_000), []
    for _ in range(3):
        links.append(silence(media, 1_000))
        fetch(media, links[0])
    assert [fetch(media, link).status_code for link in links] == [200, 404, 200]
    assert len(fetch(media, silence(media, 10_000)).body) > 40_000


def test_a_sound_can_be_fetched_in_parts():
    media = MediaCache()
    link = silence(media, 100)
    part = fetch(media, link, (b"range", b"bytes=8-11"))
    assert (part.status_code, bytes(part.body)) == (206, b"WAVE")
    assert bytes(fetch(media, link, (b"range", b"bytes=8-")).body) == fetch(media, link).body[8:]
    assert fetch(media, link, (b"range", b"bytes=9999-")).status_code == 416


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
def test_a_tone_is_drawn_at_its_height_and_time(rate):
    tone = np.sin(2 * np.pi * 2_000 * np.arange(rate) / rate) * (np.arange(rate) > rate // 2)
    lightness = np.asarray(spectrogram_image(tone, rate).convert("L"))
    assert lightness[:, 450].argmax() / (len(lightness) - 1) == 0.75
    assert lightness[:, :280].max() == lightness.min()


def test_silence_and_a_single_sample_can_be_drawn():
    assert "peak −∞ dBFS" in draw_waveform(np.zeros((1, 1), np.float32), 16_000)
    assert np.ptp(np.asarray(spectrogram_image(np.zeros(1), 16_000).convert("L"))) == 0
