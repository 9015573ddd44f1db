"""Tiny random models with the released vocabularies, which are all that two of the runtimes take."""

import dataclasses

import torch
from whisper.model import ModelDimensions, Whisper

import nemo_like
from nemo_like.training.build_model import add_languages

V3 = {"n_vocab": 51_866, "n_mels": 128}
# The sizes, the languages added, the one to ask for, and its code in the export.
LAYOUTS = {
    "english": ({"n_vocab": 51_864}, [], "en", "en"),
    "turbo": (V3 | {"n_audio_layer": 3, "n_text_layer": 1}, [], "yue", "yue"),
    "added": ({}, ["tw", "yue"], "tw", "su"),
    "added to large-v3": (V3, [{"code": "ee", "replace": "de"}, "tw"], "tw", "su"),
}


def save_as_openai_does(path, **sizes):
    """In fp16, with no tokenizer. It writes only small letters. Returns it as openai-whisper has it."""
    usual = {"n_mels": 80, "n_vocab": 51_865, "n_audio_ctx": 1500, "n_text_ctx": 32}
    for side in ("audio", "text"):
        usual |= {f"n_{side}_state": 32, f"n_{side}_head": 2, f"n_{side}_layer": 2}
    torch.manual_seed(0)
    model = Whisper(ModelDimensions(**usual | sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.1 if parameter.ndim == 1 else 0.25)
        # Few tokens can win, so that rounding seldom changes which does.
        table = model.decoder.token_embedding.weight
        table[:64] = table[90:50_258] = table[-1501:] = 0
        # Or it would repeat one letter, whatever the language and the sound.
        table[50_259:50_359] *= 8
        model.decoder.ln.weight.normal_()
        model.decoder.positional_embedding *= 8
        model.encoder.positional_embedding *= 4
    weights = {name: tensor.half() for name, tensor in model.state_dict().items()}
    torch.save({"dims": dataclasses.asdict(model.dims), "model_state_dict": weights}, path)
    model.load_state_dict(weights)
    return model


def random_stock_whisper(path, added=(), **sizes):
    save_as_openai_does(path, **sizes)
    model = nemo_like.load(path, device="cpu")
    add_languages(model, added, lambda code: ["text"], 0)
    with torch.no_grad():  # An added token starts as the mean of the others, which would hide a wrong row.
        for token in model.prompt.taught_tokens:
            model.network.decoder.embedding[token].normal_(0, 2)
    specials = range(model.tokenizer.eos_id + 1, model.prompt.time_token(0))
    model.suppressed_tokens = sorted({*model.suppressed_tokens, *specials})
    return model
