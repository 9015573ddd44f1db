import dataclasses
import io
import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like.audio import codecs
from nemo_like.data import codec_rows
from nemo_like.errors import InputError
from tests.codec_models import make_codec, own_decoding, random_codes
from tests.helpers import write_rows

MIMI = codecs.Codec("mimi", "mimi", 24_000, 1_920, 2_048, range(1, 33), (8, 16, 32))


@pytest.fixture(scope="module")
def tiny_mimi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mimi")
    return str(folder), make_codec("mimi", folder)


def heard(fields, codec, offset=0.0, duration=None):
    recording = codec_rows.token_recording(fields, str(codec), "row")
    file = io.BytesIO(recording.sources[0].source)
    assert codec_rows.is_token_audio(file)
    samples, rate = codec_rows.read_token_audio(file, offset, duration)
    assert rate == recording.sampling_rate
    if not offset and duration is None:
        assert samples.shape == (1, recording.num_samples)
    return samples[0]


@pytest.mark.parametrize("kind", ["mimi", "encodec", "dac"])
def test_both_orientations_give_the_samples_of_the_codecs_own_decoder(kind, tmp_path):
    network = make_codec(kind, tmp_path)
    for codes in (random_codes(11), random_codes(11, num_codebooks=2), random_codes(3)):
        expected = own_decoding(kind, network, codes)
        assert not np.allclose(expected, own_decoding(kind, network, codes[:, ::-1]), atol=1e-5)
        for matrix in (codes, codes.T):
            np.testing.assert_allclose(
                heard({"audio_tokens": matrix.tolist()}, tmp_path), expected, atol=1e-6
            )


@pytest.mark.parametrize("kind", ["mimi", "encodec", "dac"])
def test_what_a_config_leaves_out_is_as_in_transformers(kind, tmp_path):
    own = transformers.AutoConfig.for_model(kind)
    own.save_pretrained(tmp_path / "whole")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    codec = codecs.find_codec(tmp_path)
    assert codec == dataclasses.replace(codecs.find_codec(tmp_path / "whole"), name=codec.name)
    assert codec.possible_codebooks[-1] == (own.n_codebooks if kind == "dac" else own.num_quantizers)


def test_a_stretch_of_a_long_row_is_that_stretch_of_the_whole(tiny_mimi, monkeypatch):
    folder, network = tiny_mimi
    monkeypatch.setattr(codecs, "_WINDOW_SECONDS", 4)
    fields = {"audio_tokens": (codes := random_codes(200)).tolist()}
    whole = heard(fields, folder)
    np.testing.assert_allclose(whole, own_decoding("mimi", network, codes), atol=1e-3 * np.abs(whole).max())
    np.testing.assert_array_equal(heard(fields, folder, 3.5, 5.25), whole[84_000:210_000])


def test_decoding_ignores_autocast_and_leaves_the_random_state(tiny_mimi, tmp_path):
    folder, network = shutil.copytree(tiny_mimi[0], tmp_path / "unloaded"), tiny_mimi[1]
    codes, state = random_codes(9), torch.get_rng_state()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        samples = heard({"audio_tokens": codes}, folder)
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_allclose(samples, own_decoding("mimi", network, codes), atol=1e-6)


def test_other_spellings_of_a_matrix_read_the_same():
    codes = random_codes(5)
    nested = np.empty(len(codes), object)
    nested[:] = list(codes)
    for value in (json.dumps(codes.tolist()), codes[None, None].tolist(), codes.astype(float), nested):
        np.testing.assert_array_equal(codec_rows.token_matrix({" Audio_Tokens": value}), codes)
    assert codec_rows.has_tokens({"audio_tokens": []})
    assert not any(codec_rows.has_tokens({"audio_tokens": blank}) for blank in (None, ""))


@pytest.mark.parametrize(
    ("shape", "fields", "axis", "reason"),
    [
        ((8, 100), {}, 1, "because the codec takes 1 to 32 codebooks"),
        ((32, 8), {"num_frames": 8}, 1, "because num_frames is 8"),
        ((8, 32), {"num_quantizers": "32"}, 0, "because num_quantizers is 32"),
        ((8, 32), {"duration": 0.62}, 0, "because duration is 0.62 s"),
        ((5, 8), {}, 0, "because the codec is usually run with 8 codebooks"),
        ((8, 8), {"time_axis": 0}, 0, "because time_axis is 0"),
        ((8, 32), {}, 1, "a guess"),
        ((8, 8), {"num_frames": 8}, 1, "a guess"),
    ],
)
def test_the_time_axis_is_chosen_and_explained(shape, fields, axis, reason):
    layout = codec_rows.find_token_layout(fields, shape, MIMI)
    assert (layout.time_axis, layout.is_guess) == (axis, reason == "a guess")
    assert f"time is the {['first', 'second'][axis]} axis, {reason}" in str(layout)


@given(st.integers(1, 32), st.integers(1, 80), st.sampled_from([None, "num_frames", "num_quantizers"]))
def test_turning_a_matrix_turns_its_time_axis(num_codebooks, num_frames, field):
    sizes = {"num_frames": num_frames, "num_quantizers": num_codebooks}
    fields, shape = {field: sizes[field]} if field else {}, (num_codebooks, num_frames)
    one, other = (codec_rows.find_token_layout(fields, shape, MIMI) for shape in (shape, shape[::-1]))
    assert dataclasses.replace(one, time_axis=other.time_axis) == other
    assert not field or one.num_frames == num_frames


def test_a_guess_is_not_silent(tiny_mimi, caplog):
    codec_rows._warn_of_guess.cache_clear()
    codec_rows.token_recording({"audio_tokens": random_codes(4)}, tiny_mimi[0], "row")
    assert "Set time_axis" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"audio_tokens": [[1, 2], [3]]}, "ragged"),
        ({"audio_tokens": []}, "empty"),
        ({"audio_tokens": [[], []]}, "empty"),
        ({"audio_tokens": [1, 2, 3]}, "no matrix"),
        ({"audio_tokens": "1 2"}, "not JSON"),
        *(({"audio_tokens": [[1, code]]}, "other than codes") for code in (1.5, None, "2", 10**30)),
        ({"audio_tokens": [[1, 64]]}, "the code 64, and this codec's are 0 to 63"),
        ({"audio_tokens": [[-1, 2]]}, "the code -1"),
        ({"audio_tokens": random_codes(9, 5)}, "5 × 9, but the codec takes 1 to 4 codebooks"),
        ({"audio_tokens": random_codes(9), "num_frames": 7}, "4 × 9, but num_frames is 7"),
        ({"audio_tokens": random_codes(9), "num_frames": 4}, "num_frames is 4 and the codec takes"),
        ({"audio_tokens": random_codes(9), "num_frames": "many"}, "num_frames is 'many'"),
    ],
)
def test_a_bad_matrix_is_explained(fields, message, tiny_mimi):
    with pytest.raises(InputError, match=message):
        codec_rows.token_recording(fields, tiny_mimi[0], "row")


def test_a_missing_or_wrong_codec_is_explained(tiny_mimi, tmp_path, monkeypatch):
    fields = {"audio_tokens": random_codes(9)}
    with pytest.raises(InputError, match="--codec"):
        codec_rows.token_recording(fields, None, "row")
    with pytest.raises(InputError, match="is not a folder here"):
        codecs.find_codec(tmp_path / "absent")
    for config, message in (
        ({"model_type": "whisper"}, "of type whisper"),
        ({"model_type": "dac", "n_codebooks": "nine"}, "is damaged"),
        ({"model_type": "encodec", "chunk_length_s": 1}, "loudness scale"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(InputError, match=message):
            codecs.find_codec(tmp_path)

    shutil.copy(f"{tiny_mimi[0]}/config.json", tmp_path)
    # The weights are needed only for the sound.
    assert codec_rows.token_recording(fields, str(tmp_path), "row").duration == 0.72
    with pytest.raises(InputError, match="did not load"):
        heard(fields, tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'nemo_like\[codec\]'"):
        heard(fields, tmp_path)


def test_a_corpus_of_tokens_is_transcribed_like_its_sound_and_trained_on(tiny_mimi, tiny, tmp_path, cli):
    folder, network = tiny_mimi
    matrices = [random_codes(6 + index, seed=index) for index in range(4)]
    rows = [
        {"audio_tokens": (codes.T if index % 2 else codes).tolist(), "text": "yes", "lang": "en"}
        for index, codes in enumerate(matrices)
    ]
    manifest = write_rows(tmp_path / "tokens.jsonl", rows)
    code, out, _ = cli("transcribe", tiny, manifest, "--codec", folder, "--format", "jsonl")
    clips = [(own_decoding("mimi", network, codes), 24_000) for codes in matrices]
    expected = [transcript.text for transcript in nemo_like.load(tiny).transcribe(clips, language="en")]
    assert (code, [json.loads(line)["pred_text"] for line in out.splitlines()]) == (0, expected)

    settings = {"model.pretrained": tiny, "data.train": manifest, "data.val": manifest, "data.codec": folder}
    test = write_rows(tmp_path / "test.jsonl", rows[:1])
    report = nemo_like.train(
        settings, {"data.test": test}, "recipe=plain", "trainer.max_steps=1", out=tmp_path / "run"
    )
    assert report["test"]["after"]["num_utterances"] == 1 and report["filtered"] == {"data.test": 1}
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()
