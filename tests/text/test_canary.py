import pickle

import pytest

from nemo_like import InputError


def spelled(model, **slots):
    ids = model.prompt.encode(model.prompt.resolve({"source_lang": "en"} | slots))
    return model.tokenizer.decode(ids, keep_special=True)


def test_every_slot(canary):
    slots = {"pnc": False, "itn": "Yes", "timestamp": 1, "diarize": "<|diarize|>", "emotion": "Happy"}
    assert spelled(canary, target_lang="German", decodercontext="Nein.", **slots) == (
        "<|startofcontext|>Nein.<|startoftranscript|><|emo:happy|><|en|><|de|><|nopnc|><|itn|><|timestamp|><|diarize|>"
    )


@pytest.mark.parametrize(
    ("token", "values"), [("pnc", [True, "YES", "True", "1", None]), ("nopnc", [False, "No", 0, "noPnC"])]
)
def test_switches_take_booleans_and_any_letter_case(canary, token, values):
    assert all(f"<|{token}|>" in spelled(canary, pnc=value) for value in values)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"pnc": "maybe"}, "pnc is 'maybe'. Use yes or no"),
        ({"emotion": "bored"}, "emotion is 'bored'"),
        ({"task": "sing"}, "task is 'sing'"),
        ({"target_lang": "fr"}, "target_lang is 'fr'.*Use one of: de en"),
    ],
)
def test_a_bad_slot_is_named(canary, slots, message):
    with pytest.raises(InputError, match=message):
        spelled(canary, **slots)


def test_text_that_looks_special_stays_text_in_a_worker_too(canary):
    for tokenizer in (canary.tokenizer, pickle.loads(pickle.dumps(canary.tokenizer))):
        ids = tokenizer.encode("Yes <|endoftext|> <pad> <|de|>", "en")
        assert not set(ids) & {tokenizer.eos_id, tokenizer.pad_id, tokenizer.token_id("<|de|>")}
