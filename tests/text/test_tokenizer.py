import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like import InputError
from nemo_like.text.sentencepiece import BYTE, SentencePieceTokenizer, learn_pieces

WORDS = [
    "今日は",
    "天気がいい",
    "鬱",
    "カタカナ。",
    "नमस्ते",
    "क्षत्रिय",
    "हिंदी",
    "👩‍👩‍👧‍👦",
    "🇯🇵",
    "😀",
    "👍🏽",
    " ",
    "ok",
]
TEXTS = st.lists(st.sampled_from(WORDS) | st.characters(min_codepoint=0x900, max_codepoint=0x97F)).map(
    "".join
)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, whisper_tiny):
    if request.param == "byte-level":
        return whisper_tiny.tokenizer
    model = learn_pieces(["今日は 天気 नमस्ते ok"] * 3, 30)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=BYTE)
    model.trainer_spec.byte_fallback = True
    return SentencePieceTokenizer.unified(model, ["<pad>", "<|endoftext|>"])


@given(TEXTS)
def test_cut_at_every_token_no_piece_is_half_a_character_or_taken_back(tokenizer, text):
    ids, expected = tokenizer.encode(text), " ".join(text.split())
    decoder, given_so_far = nemo_like.IncrementalDecoder(tokenizer), ""
    for length, token in enumerate(ids, start=1):
        given_so_far += decoder.push(token)
        assert given_so_far == tokenizer.decode(ids[:length]).rstrip("\ufffd").rstrip()
    assert given_so_far + decoder.flush() == expected
    for place in range(len(ids) + 1):
        assert (
            "".join(decoder.decode([ids[:place], torch.tensor([ids[place:]], dtype=torch.long)])) == expected
        )


@given(st.lists(st.integers(0, 300) | st.integers(50_000, 52_000), max_size=30))
def test_any_ids_give_what_decoding_them_together_does(tokenizer, ids):
    found = list(nemo_like.IncrementalDecoder(tokenizer).decode(iter(np.array(ids, dtype=np.int32))))
    assert "".join(found) == tokenizer.decode(ids) and all(found)


def test_special_tokens_are_kept_on_request(tokenizer):
    ids = [*tokenizer.encode("ok"), tokenizer.eos_id]
    assert (
        "".join(nemo_like.IncrementalDecoder(tokenizer, keep_special_tokens=True).decode(ids))
        == "ok<|endoftext|>"
    )


def test_the_work_for_a_token_does_not_grow_with_the_text(tokenizer):
    class Counting:
        calls = itertools.count()

        def bytes_of(self, token, keep_special):
            next(self.calls)
            return tokenizer.bytes_of(token)

    decoder, ids = nemo_like.IncrementalDecoder(Counting()), tokenizer.encode("鬱 😀 नमस्ते") * 500
    assert len("".join(map(decoder.push, ids))) > 4000 and next(Counting.calls) == len(ids)
    assert len(pickle.dumps({name: v for name, v in vars(decoder).items() if name != "_tokenizer"})) < 300


@pytest.mark.parametrize("ids", [[[1], [2]], [-100], "text", [0.5]])
def test_what_is_not_one_texts_ids_is_refused(tokenizer, ids):
    with pytest.raises(InputError):
        nemo_like.IncrementalDecoder(tokenizer).push(ids)
