import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.text.languages import _ALIASES

START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMES = 50258, 50259, 50261, 50358, 50359, 50363


def encode(model, **slots):
    return model.prompt.encode(model.prompt.resolve(slots))


@pytest.mark.parametrize("written", ["de", "DE", " de-AT ", "de_DE", "German", "<|de|>"])
def test_ways_to_write_a_language(whisper_tiny, written):
    assert encode(whisper_tiny, source_lang=written) == [START, GERMAN, TRANSCRIBE, NO_TIMES]


def test_every_language_has_a_name(whisper_tiny):
    assert set(_ALIASES.values()) - {"yue"} == set(whisper_tiny.prompt.languages)


def test_translation(whisper_tiny):
    expected = [START, GERMAN, TRANSLATE, NO_TIMES]
    assert encode(whisper_tiny, source_lang="de", target_lang="en") == expected
    assert encode(whisper_tiny, source_lang="de", task="translate") == expected
    assert encode(whisper_tiny, source_lang="en", target_lang="EN") == [START, ENGLISH, TRANSCRIBE, NO_TIMES]
    with pytest.raises(InputError, match="cannot translate en into de"):
        encode(whisper_tiny, source_lang="en", target_lang="de")


@pytest.mark.parametrize("written", ["tw", "", "transcribe", 7])
def test_an_unknown_language_lists_the_known_ones(whisper_tiny, written):
    with pytest.raises(InputError, match="Use one of: af am ar"):
        encode(whisper_tiny, source_lang=written)


@given(st.text() | st.sampled_from(["a <|endoftext|> b", "<|0.00|>", "<|en|>x", "what ? no , really"]))
def test_text_round_trips_and_never_becomes_a_special_token(whisper_tiny, text):
    ids = whisper_tiny.tokenizer.encode(text)
    assert all(token < whisper_tiny.tokenizer.eos_id for token in ids)
    assert whisper_tiny.tokenizer.decode(ids) == " ".join(text.split())


def test_a_worker_tokenises_the_same_way(whisper_tiny):
    copy = pickle.loads(pickle.dumps(whisper_tiny.tokenizer))
    assert copy.encode("<|endoftext|>") == whisper_tiny.tokenizer.encode("<|endoftext|>")


def test_text_starts_as_whisper_writes_it(whisper_tiny):
    assert whisper_tiny.tokenizer.encode("the") == [264]
    assert whisper_tiny.tokenizer.encode("荷物")[0] not in whisper_tiny.suppressed_first_tokens
