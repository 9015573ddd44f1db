import json
import socket
import sys

import ctranslate2
import numpy as np
import pytest
import torch
from faster_whisper import WhisperModel

import nemo_like
from nemo_like import InputError
from nemo_like.export import ctranslate2 as writer
from nemo_like.training.build_model import add_languages
from tests.helpers import RATE, make_whisper, sound

V3 = {"num_mel_bins": 128, "languages": ("en", "de", "ja", "hi", "yue"), "text_vocab": 270}
# The model, the languages added to it, the one to ask for, and its code in the export.
LAYOUTS = {
    "multilingual": ({}, [], "de", "de"),
    "english": ({"multilingual": False}, [], "en", "en"),
    "large-v3": (V3, [], "yue", "yue"),
    "turbo": (V3 | {"encoder_layers": 3, "decoder_layers": 1, "decoder_attention_heads": 4}, [], "hi", "hi"),
    "added": ({}, ["tw"], "tw", "hi"),
    "two added to large-v3": (V3, ["tw", "ee"], "ee", "de"),
    "taken over": ({}, [{"code": "tw", "replace": "de"}], "tw", "de"),
    "added and known to faster-whisper": ({}, ["yue"], "yue", "yue"),
}


def random_whisper(folder, added=(), **layout):
    """It writes only letters, so its text shows every token."""
    make_whisper(folder, **{"max_target_positions": 448, "init_std": 0.4} | layout)
    model = nemo_like.load(folder, device="cpu")
    add_languages(model, added, lambda code: ["text"], 0)
    tokens = range(model.network.decoder.config.vocab_size)
    model.suppressed_tokens = [token for token in tokens if not model.tokenizer.bytes_of(token).isalnum()]
    return model


@torch.no_grad()
def our_greedy_text(model, audio, language, length):
    cross = model.network.encode(torch.from_numpy(audio)[None], torch.tensor([len(audio)]), "full")
    decoder, tokens = (
        model.network.decoder,
        model.prompt.encode(model.prompt.resolve({"source_lang": language})),
    )
    for _ in range(length):
        logits = decoder.logits(decoder(torch.tensor([tokens]), cross))[0, -1]
        logits[model.suppressed_tokens] = -torch.inf
        tokens.append(int(logits.argmax()))
    return model.tokenizer.decode(tokens)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_faster_whisper_gives_our_greedy_text_with_no_network(tmp_path, monkeypatch, layout):
    sizes, added, language, code = LAYOUTS[layout]
    ours, audio, reports = (
        random_whisper(tmp_path / "in", added, **sizes),
        np.pad(sound(2), (0, 28 * RATE)),
        [],
    )
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it asked for the network"))
    out = nemo_like.export(ours, tmp_path / "out", to="ctranslate2", check=False, on_report=reports.append)
    assert reports[0]["language_codes"].get(language, language) == code

    theirs = WhisperModel(str(out), device="cpu", compute_type="float32", cpu_threads=1)
    assert theirs.model.is_multilingual == ours.prompt.multilingual
    search = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "max_new_tokens": 40}
    [segment], _ = theirs.transcribe(audio, code, suppress_tokens=list(ours.suppressed_tokens), **search)
    assert len(segment.tokens) > 15
    assert segment.text == our_greedy_text(ours, audio, language, len(segment.tokens))
    if ours.prompt.multilingual:
        assert segment.text != our_greedy_text(ours, audio, "en", len(segment.tokens))
        detectable = {found for found, _ in theirs.detect_language(audio)[2]}
        assert code in detectable and detectable <= set(theirs.supported_languages)


@pytest.mark.parametrize(
    ("extras", "heads"), [({"alignment_heads": [[0, 1]]}, [[0, 1]]), ({}, [[1, 0], [1, 1]])]
)
def test_the_decoding_settings_are_carried(model, tmp_path, extras, heads):
    model.extras = extras
    out = nemo_like.export(model, tmp_path, to="ctranslate2", check=False)
    config = json.loads((out / "config.json").read_text())
    assert config["alignment_heads"] == heads
    assert config["suppress_ids"] == model.suppressed_tokens
    assert config["suppress_ids_begin"] == model.suppressed_first_tokens
    features = ctranslate2.StorageView.from_array(np.ones((1, 80, 3000), dtype=np.float32))
    start = [model.tokenizer.token_id("<|startoftranscript|>")]
    assert ctranslate2.models.Whisper(str(out)).align(features, start, [[70, 71]], 100)[0].alignments


@pytest.mark.parametrize(
    ("layout", "added", "message"),
    [
        ({"max_source_positions": 500}, [], "takes 10 s"),
        ({"languages": ("en", "ja")}, ["tw"], "none is left to lend its code to tw"),
    ],
)
def test_a_whisper_that_faster_whisper_cannot_run_is_refused(tmp_path, layout, added, message):
    with pytest.raises(InputError, match=message):
        nemo_like.export(random_whisper(tmp_path / "in", added, **layout), tmp_path / "a/b", to="ctranslate2")
    assert not (tmp_path / "a").exists()


def test_canary_is_refused(canary, tmp_path):
    with pytest.raises(InputError, match="exports to nemo or transformers"):
        nemo_like.export(canary, tmp_path / "out", to="ctranslate2")


def test_a_missing_package_gets_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(InputError, match=r"pip install 'nemo_like\[export\]'"):
        nemo_like.export("no/such/model", tmp_path, to="ctranslate2")


def test_a_failure_in_mid_write_leaves_nothing(model, tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writer, "write_json", fill_disk)
    with pytest.raises(OSError):
        nemo_like.export(model, tmp_path / "out", to="ctranslate2")
    assert not list(tmp_path.iterdir())


def test_faster_whisper_is_another_name_for_the_same_export(cli, tiny, tmp_path):
    for to in ("faster-whisper", "ctranslate2"):  # The second replaces the first, as its own.
        assert cli("export", tiny, tmp_path, "--to", to, "--no-check")[0] == 0
        assert (tmp_path / "model.bin").exists()
