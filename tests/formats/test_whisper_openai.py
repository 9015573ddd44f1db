import os

import huggingface_hub
import pytest
import torch
import whisper

import nemo_like
from nemo_like import InputError
from nemo_like.formats import hub
from tests.export.stock_layouts import V3, random_stock_whisper, save_as_openai_does
from tests.helpers import assert_close, same_weights, sound


@pytest.mark.parametrize("sizes", [{}, {"n_vocab": 51_864}, V3], ids=["multilingual", "english", "large-v3"])
@torch.no_grad()
def test_openais_own_file_gives_its_prompt_its_tokens_and_its_logits(tmp_path, sizes):
    theirs, audio = save_as_openai_does(tmp_path / "a.pt", **sizes), torch.from_numpy(sound(1))
    ours = nemo_like.load(tmp_path / "a.pt", device="cpu")
    language, text = ours.prompt.languages[-1], "Füße 140/80"
    tokenizer = whisper.tokenizer.get_tokenizer(
        theirs.is_multilingual, num_languages=theirs.num_languages, language=language
    )
    tokens = ours.prompt.encode(ours.prompt.resolve({"source_lang": language})) + ours.tokenizer.encode(text)
    assert tokens == [*tokenizer.sot_sequence_including_notimestamps, *tokenizer.encode(f" {text}")]
    assert {*tokenizer.non_speech_tokens, tokenizer.no_speech} <= set(ours.suppressed_tokens)
    assert tokenizer.no_timestamps not in ours.suppressed_tokens

    mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(audio), theirs.dims.n_mels)
    decoder, cross = (
        ours.network.decoder,
        ours.network.encode(audio[None], torch.tensor([len(audio)]), "full"),
    )
    logits = decoder.logits(decoder(torch.tensor([tokens]), cross))
    assert_close(logits, theirs(mel[None], torch.tensor([tokens])), 1e-3)


def test_our_own_file_keeps_its_settings_and_needs_no_hub(tmp_path, monkeypatch):
    model = random_stock_whisper(tmp_path / "a.pt")
    model.window, model.suppressed_tokens = "fit", [7]
    path = nemo_like.export(model, tmp_path / "b.pt", to="openai", check=False, quiet=True)

    def refuse(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(hub, "snapshots", lambda _: [])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    again = nemo_like.load(path, device="cpu")
    assert same_weights(model, again) and (again.window, again.suppressed_tokens) == ("fit", [7])
    with pytest.raises(InputError, match=r"a\.pt: it needs the tokenizer\.json of openai/whisper-tiny"):
        nemo_like.load(tmp_path / "a.pt")


def test_a_file_that_is_no_whisper_is_refused_and_never_run(tmp_path):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_as_openai_does(tmp_path / "small.pt", n_vocab=2000)
    contents = {
        "is damaged": {"dims": Program(), "model_state_dict": {}},
        "not a Whisper model in OpenAI's format": {"weight": torch.zeros(1)},
        "it has no 'n_mels'": {"dims": {}, "model_state_dict": {}},
        "no released Whisper has its 2000 tokens": torch.load(tmp_path / "small.pt"),
    }
    for message, content in contents.items():
        torch.save(content, tmp_path / "a.pt")
        with pytest.raises(InputError, match=rf"a\.pt.*{message}"):
            nemo_like.load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
