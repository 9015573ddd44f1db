import base64
import sys

import librosa
import numpy as np
import onnxruntime
import pytest
import sherpa_onnx
import soundfile
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like import InputError
from nemo_like.audio.samples import mel_filters
from nemo_like.export.run import runtime_of
from nemo_like.export.sherpa import fastconformer, graph
from nemo_like.export.sherpa.decoder import has_looped
from nemo_like.text.sentencepiece import BYTE, UNIFIED, SentencePieceTokenizer, _extended
from nemo_like.training.build_model import _resize_vocabulary, add_languages
from tests.export.test_ctranslate2 import V3, random_whisper
from tests.helpers import RATE, assert_close, read_jsonl, sound

# The model, the languages added to it, and the one to ask for.
LAYOUTS = {
    "english": ({"multilingual": False}, [], "en"),
    "turbo": (V3 | {"encoder_layers": 3, "decoder_layers": 1, "decoder_attention_heads": 4}, [], "yue"),
    "added": ({}, ["twi"], "twi"),
    "taken over": ({}, [{"code": "tw", "replace": "de"}], "tw"),
}


def loaded(model, folder, quantize=None):
    runtime = runtime_of(model, "onnx", quantize)
    folder.mkdir(exist_ok=True)
    runtime.write(folder)
    runtime.load(str(folder), "cpu")
    return runtime


def their_text(runtime, audio, **slots):
    return runtime.run(runtime.greedy_call(runtime.model.prompt.resolve(slots)), audio)


def files(folder):
    return [str(folder / name) for name in ("encoder.onnx", "decoder.onnx", "tokens.txt")]


def decoded(recognizer, audio):
    stream = recognizer.create_stream()
    stream.accept_waveform(RATE, audio)
    recognizer.decode_stream(stream)
    return stream.result


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def between_silences(seconds):
    """sherpa-onnx mirrors a clip's ends in its first and last frames, which a random model would notice."""
    return np.pad(sound(seconds), (800, 880))


@torch.no_grad()
def our_cross(model, audio):
    return model.network.encode(torch.from_numpy(audio)[None], torch.tensor([len(audio)]), model.window)


@torch.no_grad()
def our_text(model, audio, length, **slots):
    cross, decoder = our_cross(model, audio), model.network.decoder
    tokens = model.prompt.encode(model.prompt.resolve(slots))
    for step in range(length):
        logits = decoder.logits(decoder(torch.tensor([tokens]), cross))[0, -1]
        logits[model.suppressed_tokens + model.suppressed_first_tokens * (step == 0)] = -torch.inf
        tokens.append(int(logits.argmax()))
    return model.tokenizer.decode(tokens)


@pytest.fixture(scope="module")
def short_window(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    model = random_whisper(folder / "in")
    model.window = "fit"
    return loaded(model, folder), folder


@pytest.fixture(scope="module")
def loop_finder(tmp_path_factory):
    built, path = graph.Graph({}, int8=False), tmp_path_factory.mktemp("loop") / "loop.onnx"
    built.output(has_looped(built, built.input("tokens", ["count"], np.int64)), "loops", [1], np.bool_)
    built.save(path, {})
    return session(path)


@given(
    st.lists(st.integers(0, 2), max_size=5), st.lists(st.integers(0, 2), min_size=1, max_size=18), st.data()
)
def test_a_text_is_ended_only_after_more_repeats_than_speech_has(loop_finder, opening, phrase, data):
    tokens = opening + phrase * data.draw(st.sampled_from([1, 11, 12, 15, 16, 31, 32]))
    spans = {period: max(12 * period, 32) for period in range(1, 17)}
    ends = {period: tokens[-span:] for period, span in spans.items() if span <= len(tokens)}
    [found] = loop_finder.run(None, {"tokens": np.array(tokens)})
    assert found.item() == any(end[period:] == end[:-period] for period, end in ends.items())


# Whisper


def test_a_loop_is_ended(tmp_path):
    model = random_whisper(tmp_path / "in")
    model.suppressed_tokens += set(range(model.network.decoder.config.vocab_size)) - {
        *model.tokenizer.encode("a")[-1:]
    }
    assert their_text(loaded(model, tmp_path), between_silences(3), source_lang="en").count("a") == 32


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whisper_gives_our_greedy_text(tmp_path, layout):
    sizes, added, language = LAYOUTS[layout]
    model, audio = random_whisper(tmp_path / "in", added, **sizes), between_silences(1)
    # So that each token is one letter.
    model.suppressed_tokens += range(256, model.tokenizer.eos_id)
    first = our_text(model, audio, 1, source_lang=language)
    model.suppressed_first_tokens = model.tokenizer.encode(first)[-1:]
    runtime = loaded(model, tmp_path)
    text = their_text(runtime, audio, source_lang=language)
    # Its own limit would be fewer than 10 tokens.
    assert len(text) > 25 and text[0] != first
    assert text == our_text(model, audio, len(text), source_lang=language)
    if model.prompt.multilingual:
        slots = {"source_lang": language, "task": "translate"}
        assert text != their_text(runtime, audio, **slots) == our_text(model, audio, len(text), **slots)


@pytest.mark.parametrize("padding", [-1, 1, 3000])
def test_the_text_does_not_depend_on_the_padding_that_is_asked_for(short_window, padding):
    (runtime, folder), audio = short_window, between_silences(3)
    recognizer = sherpa_onnx.OfflineRecognizer.from_whisper(*files(folder), tail_paddings=padding)
    text = decoded(recognizer, np.pad(audio, (80, 0))).text
    assert len(text) > 15 and text == our_text(runtime.model, audio, len(text), source_lang="en")


@settings(max_examples=12)
@example(frames=2950, zeros=50, gain=1)
@given(frames=st.integers(12, 300), zeros=st.integers(1, 50), gain=st.sampled_from([0, 1e-4, 1]))
def test_the_encoder_fills_the_models_own_window_with_silence(short_window, frames, zeros, gain):
    runtime, folder = short_window
    audio = np.pad(gain * sound((frames - 3) / 100), (0, 480))
    mel = runtime.model.network.encoder.features(torch.from_numpy(audio)[None]).numpy()
    _, values = session(folder / "encoder.onnx").run(None, {"mel": np.pad(mel, ((0, 0), (0, 0), (0, zeros)))})
    assert_close(torch.from_numpy(values), torch.cat(our_cross(runtime.model, audio).values, dim=1)[0])


def test_it_detects_our_language_though_its_token_is_suppressed_and_times_the_tokens(short_window, tmp_path):
    model, audio = short_window[0].model, between_silences(3)
    probe = model.prompt.language_probe
    with torch.no_grad():
        decoder = model.network.decoder
        logits = decoder.logits(decoder(torch.tensor([probe.prefix]), our_cross(model, audio)))[0, 0]
    least, *_, likeliest = sorted(probe.tokens, key=lambda code: logits[probe.tokens[code]])

    def result(folder):
        options = {"language": "", "enable_token_timestamps": True}
        return decoded(sherpa_onnx.OfflineRecognizer.from_whisper(*files(folder), **options), audio)

    found = result(short_window[1])
    assert found.lang == likeliest != "en" and len(found.timestamps) == len(found.tokens) > 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.prompt, "default_language", least)
        runtime_of(model, "onnx").write(tmp_path)
    assert result(tmp_path).lang == least


def test_int8_is_small_and_close_to_fp32(tmp_path):
    model = random_whisper(
        tmp_path / "in", d_model=80, encoder_ffn_dim=400, decoder_ffn_dim=400, init_std=0.1
    )
    model.window, model.suppressed_tokens, model.suppressed_first_tokens = "fit", [], []
    # As in the released models, the embeddings have much in common.
    model.network.decoder.embedding.data += torch.randn(80)
    mel = model.network.encoder.features(torch.from_numpy(sound(1))[None]).numpy()
    logits, sizes, empty = [], [], np.zeros((2, 1, 0, 80), dtype=np.float32)
    for quantize in (None, "int8"):
        loaded(model, folder := tmp_path / str(quantize), quantize)
        decoder, audio = (
            session(folder / "decoder.onnx"),
            session(folder / "encoder.onnx").run(None, {"mel": mel}),
        )
        inputs = (np.array([[5, 90, 200]]), empty, empty, *audio, np.array([0]))
        names = (one.name for one in decoder.get_inputs())
        logits.append(torch.from_numpy(decoder.run(None, dict(zip(names, inputs, strict=True)))[0]))
        sizes.append((folder / "decoder.onnx").stat().st_size)
    assert_close(*(one - one.mean() for one in logits), 0.03)
    assert sizes[1] < 0.5 * sizes[0]


def test_the_command_says_what_int8_cost_and_survives_broken_characters(tiny, tmp_path, cli):
    """A random model writes bytes that are no UTF-8."""
    out = tmp_path / "out"
    code, printed, _ = cli("export", tiny, out, "--to", "onnx", "--quantize", "int8", "--language", "de")
    assert code == 0 and "Quantising fp32 to int8" in printed and "its full 30 s window" in printed
    assert {file.name for file in out.iterdir()} >= {"encoder.onnx", "decoder.onnx", "tokens.txt"}
    assert str(tmp_path) not in (out / "README.md").read_text()


def test_weights_too_large_for_one_file_go_beside_it(short_window, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "_MAX_INLINE_BYTES", 1000)
    whole, audio = short_window[0], between_silences(1)
    out = nemo_like.export(whole.model, tmp_path / "out", to="onnx", check=False)
    assert (out / "encoder.weights").stat().st_size > 4 * (out / "encoder.onnx").stat().st_size
    apart = runtime_of(whole.model, "onnx")
    apart.load(str(out), "cpu")
    assert their_text(apart, audio, source_lang="de") == their_text(whole, audio, source_lang="de") != ""


def test_the_token_list_spells_every_byte_and_no_special_token(short_window):
    runtime, folder = short_window
    lines = (line.split() for line in (folder / "tokens.txt").read_text().splitlines())
    spelt = {int(token): base64.b64decode(symbol) for symbol, token in lines}
    assert b"".join(spelt[token] for token in runtime.model.tokenizer.encode("荷物 ɔ")).decode() == "荷物 ɔ"
    assert max(spelt) < runtime.model.tokenizer.eos_id


# Canary


@pytest.mark.parametrize(("kind", "quantize"), [("v1", None), ("flash", None), ("v2", None), ("v2", "int8")])
def test_each_kind_of_canary_gives_our_text(test_data, tmp_path, kind, quantize):
    folder, reports = test_data / "canary" / kind, []
    options = {"quantize": quantize, "check": folder / "manifest.jsonl", "on_report": reports.append}
    nemo_like.export(folder / "model.nemo", tmp_path, to="onnx", **options)
    assert reports[0]["clips"]["same"] == reports[0]["clips"]["count"] == 4
    # And with the audio as it is, which is not what the printed call passes.
    recognizer = sherpa_onnx.OfflineRecognizer.from_nemo_canary(*files(tmp_path))
    for row in read_jsonl(folder / "manifest.jsonl"):
        request = recognizer.config.model_config.canary
        request.src_lang, request.tgt_lang = row["source_lang"], row["target_lang"]
        request.use_pnc = row["pnc"] == "yes"
        recognizer.recognizer.set_config(recognizer.config)
        audio, _ = soundfile.read(folder / row["audio_filepath"], dtype="float32")
        assert decoded(recognizer, audio).text.strip() == row["text"]


@pytest.mark.parametrize("num_mels", [80, 128])
def test_a_tone_falls_into_the_bin_that_the_model_learnt(num_mels):
    ours = mel_filters(num_mels, 512).double().numpy()
    theirs = librosa.filters.mel(sr=RATE, n_fft=512, n_mels=fastconformer.NUM_BINS, fmax=7600)
    made = fastconformer.filter_weights(ours).T @ theirs
    tones = ours[:-3].argmax(axis=1)
    assert (made[:, tones].argmax(axis=0) == ours[:, tones].argmax(axis=0)).all()
    # Those above sherpa-onnx's filters get power too. Normalising takes out a bin's gain.
    assert (made.sum(axis=1) > 0.5 * ours.sum(axis=1)).all()


def test_canary_is_right_with_the_defaults_of_sherpa_onnx(canary, canary_run, tmp_path):
    loaded(canary, tmp_path)
    for row in read_jsonl(canary_run[1])[::3]:
        target = row.get("target_lang", "en")
        recognizer = sherpa_onnx.OfflineRecognizer.from_nemo_canary(*files(tmp_path), tgt_lang=target)
        audio, _ = soundfile.read(canary_run[1].parent / row["audio_filepath"], dtype="float32")
        assert decoded(recognizer, audio).text.strip() == row["text"]


@pytest.mark.parametrize("seconds", [0.01, 0.64, 1.01])
def test_the_conformer_gives_our_keys_and_values(canary, tmp_path, monkeypatch, seconds):
    monkeypatch.setattr(fastconformer, "NUM_BINS", canary.network.encoder.config.num_mels)
    monkeypatch.setattr(fastconformer, "features", lambda built, model, x: built.op("Squeeze", x, [0]))
    runtime_of(canary, "onnx").write(tmp_path)
    audio = sound(seconds)
    features, lengths = canary.network.encoder.features(
        torch.from_numpy(audio)[None], torch.tensor([len(audio)])
    )
    inputs = {"x": features[..., : lengths[0]].mT.numpy(), "x_len": lengths.numpy()}
    values, [length], _ = session(tmp_path / "encoder.onnx").run(None, inputs)
    assert_close(torch.from_numpy(values), torch.cat(our_cross(canary, audio).values, dim=1)[0, :, :length])


def test_a_canary_language_of_three_letters_gets_a_code_of_two(canary, tmp_path):
    add_languages(canary, ["deu", "twi"], lambda code: ["text"], 0)
    runtime = loaded(canary, tmp_path)
    assert runtime.language_codes() == {"en": "en", "de": "de", "deu": "zz", "twi": "tw"}
    with torch.no_grad():
        embedding = canary.network.decoder.embedding
        embedding[canary.tokenizer.token_id("<|deu|>")] = embedding[canary.tokenizer.token_id("<|de|>")]
    text = their_text(loaded(canary, tmp_path), sound(0.4), source_lang="en", target_lang="deu")
    assert text == "Ja, wir können."
    card = (nemo_like.export(canary, tmp_path / "out", to="onnx", check=False) / "README.md").read_text()
    assert "ask for deu as language='zz'.\n" in card


@pytest.mark.parametrize("token", ["<|endoftext|>", "<|nospeech|>"])
def test_a_canary_that_writes_nothing_does_so_there_too(canary, tmp_path, token):
    with torch.no_grad():
        canary.network.decoder.output_bias[canary.tokenizer.token_id(token)] = 100
    assert their_text(loaded(canary, tmp_path), sound(10), source_lang="en") == ""


def test_a_canary_writes_a_byte_piece_as_its_byte(canary, tmp_path):
    pieces = _extended(canary.tokenizer.parts[UNIFIED], (f"<0x{byte:02X}>" for byte in range(256)), BYTE)
    canary.tokenizer = SentencePieceTokenizer({UNIFIED: pieces})
    _resize_vocabulary(canary, [[0]] * len(pieces.pieces), frozenset())
    with torch.no_grad():
        canary.network.decoder.output_bias[canary.tokenizer.token_id("<0x41>")] = 100
    assert set(their_text(loaded(canary, tmp_path), sound(0.4), source_lang="en")) == {"A"}


# Refusals


def test_a_whisper_with_another_window_is_refused(tmp_path):
    with pytest.raises(InputError, match="takes 10 s"):
        nemo_like.export(random_whisper(tmp_path / "in", max_source_positions=500), tmp_path / "a", to="onnx")


def test_a_missing_package_gets_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"pip install 'nemo_like\[export\]'"):
        nemo_like.export("no/such/model", tmp_path, to="onnx")
