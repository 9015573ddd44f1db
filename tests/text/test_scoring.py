import kaldialign
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.text.normalizers import normalized_words
from nemo_like.text.scoring import Utterance, score
from nemo_like.text.terms import read_terms, score_terms

WORDS = st.lists(st.sampled_from(["a", "b", "cat", "dog"]), max_size=8)


def scores(*pairs, language="en", normalizer="auto"):
    return score([Utterance(f"row {i}", *pair, language) for i, pair in enumerate(pairs)], normalizer)


def test_a_worked_example():
    result = scores(("the cat sat down", "the bat sat"), ("go", "go on"))
    assert (result["substitutions"], result["deletions"], result["insertions"]) == (1, 1, 1)
    assert result["wer"] == 60.0 and result["cer"] == 50.0
    assert [worst["diff"] for worst in result["worst"]] == ["the [-cat-]{+bat+} sat [-down-]", "go {+on+}"]
    assert result["normalizer"] == "english" and "raw_wer" not in result


@settings(max_examples=40)
@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=5))
def test_counts_agree_with_kaldi_in_any_order(pairs):
    texts = [(" ".join(reference), " ".join(prediction)) for reference, prediction in pairs]
    result = scores(*texts, normalizer="none")
    errors = sum(kaldialign.edit_distance(*pair)["total"] for pair in pairs)
    assert result["substitutions"] + result["deletions"] + result["insertions"] == errors
    assert result["insertions"] - result["deletions"] == sum(len(b) - len(a) for a, b in pairs)
    assert result["wer"] == pytest.approx(100 * errors / max(1, result["num_words"]), abs=1e-3)
    assert scores(*reversed(texts), normalizer="none")["wer_interval"] == result["wer_interval"]


def test_the_interval_is_the_binomial_one_for_single_words():
    low, high = scores(*[("a", "a")] * 320, *[("a", "b")] * 80)["wer_interval"]
    assert (low, high) == pytest.approx((20 - 3.92, 20 + 3.92), abs=0.5)


def test_a_reference_with_no_words_is_scored_as_insertions():
    assert scores(("", "thank you"), ("one fine day out", "one fine day out"))["wer"] == 50.0
    assert scores(("...", "thank you"))["insertions"] == 2
    assert scores(("Well... 2.5 it is...", "well 2.5 it is"))["wer"] == 0.0


def test_the_raw_rate_shows_what_normalising_hides():
    result = scores(("Hello, Dr. Smith", "hello doctor Smith"))
    assert result["wer"] == 0.0 and result["raw_wer"] == pytest.approx(66.67, abs=0.01)
    assert "raw_wer" not in scores(("don't go", "Don't go."))


@pytest.mark.parametrize("normalizer", ["english", "basic"])
def test_words_in_brackets_and_marks_survive(normalizer):
    assert normalized_words("take (the red) [pill] <now>", normalizer)[:4] == ["take", "the", "red", "pill"]
    assert scores(("(the red) pill", "pill"), normalizer=normalizer)["deletions"] == 2
    assert scores(("काम", "कम"), normalizer=normalizer)["wer"] == 100.0
    assert scores(("ก่อ", "กอ"), normalizer=normalizer)["cer"] > 0


def test_unspaced_scripts_count_characters_and_ignore_spaces():
    result = scores(("今日は、晴れ。", "今日は 晴る"), language="ja")
    assert result["wer"] == result["cer"] == 20.0


def test_the_same_text_in_other_unicode_forms_is_equal():
    assert scores(("Caf\u00e9 l’été İyi", "cafe\u0301 l'été iyi"), language="fr")["wer"] == 0.0


@given(st.text() | st.text("0123456789.,$ "), st.sampled_from(["english", "basic", "none"]))
def test_any_text_normalises_to_real_words(text, normalizer):
    assert all(word and not word.isspace() for word in normalized_words(text, normalizer))


def test_a_loop_of_digits_can_be_scored():
    assert scores(("one", "1" * 5000))["wer"] == 100.0


@pytest.mark.parametrize(
    "content",
    [
        b"eGFR\nheart failure\n120/80\nunused\n",
        b"\xef\xbb\xbfEGFR\r\n\r\n  Heart  Failure\r\n120/80\r\negfr",
        "eGFR, heart failure;120/80".encode("utf-16"),
    ],
)
def test_terms(tmp_path, content):
    (tmp_path / "terms.txt").write_bytes(content)
    utterances = [
        Utterance("1", "The eGFR fell in heart failure.", "the egfr fell in heart of failure"),
        Utterance("2", "It was 120/80, eGFR fine", "it was 120/80 each fr fine heart"),
        Utterance("3", "each of us", "eGFR us"),
    ]
    result = score_terms(utterances, read_terms(tmp_path / "terms.txt"))
    assert (result["num_occurrences"], result["num_missed"], result["num_false_alarms"]) == (4, 2, 1)
    assert result["error_rate"] == 50.0
    assert {missed["term"].lower() for missed in result["missed"]} == {"egfr", "heart failure"}


def test_an_empty_list_of_terms_is_refused(tmp_path):
    (tmp_path / "terms.txt").write_text("\n \n")
    with pytest.raises(InputError, match=r"terms\.txt lists no terms"):
        read_terms(tmp_path / "terms.txt")
