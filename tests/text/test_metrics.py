import random

import kaldialign
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein
from whisper_normalizer.english import EnglishTextNormalizer

from nemo_like import InputError
from nemo_like.text import alignment
from nemo_like.text.metrics import Utterance, read_terms, score, score_terms
from nemo_like.text.normalizers import normalized_words

WORDS = st.lists(st.sampled_from(["a", "b", "cat", "dog"]), max_size=8)


def scores(*pairs, language="en", normalizer="auto"):
    return score([Utterance(f"row {i}", *pair, language) for i, pair in enumerate(pairs)], normalizer)


def test_a_worked_example():
    result = scores(("the cat sat down", "the bat sat"), ("go", "go on"))
    assert (result["substitutions"], result["deletions"], result["insertions"]) == (1, 1, 1)
    assert result["wer"] == 60.0 and result["cer"] == 50.0
    assert [worst["diff"] for worst in result["worst"]] == ["the [-cat-]{+bat+} sat [-down-]", "go {+on+}"]
    assert result["normalizer"] == "auto" and "raw_wer" not in result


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


@pytest.mark.parametrize("pair", [("a b c d", "a b c d"), ("a b c d", "a b c x"), ("a", "x y z"), ("", "")])
@pytest.mark.parametrize("count", [1, 3])
def test_no_interval_has_zero_width(pair, count):
    result = scores(*[pair] * count)
    for rate in ("wer", "cer"):
        low, high = result[f"{rate}_interval"]
        assert 0 <= low <= result[rate] <= high and high - low > 10


@pytest.mark.parametrize("damage", ["none", "lost", "added", "garbled"])
def test_a_long_text_is_scored_in_pieces_as_it_would_be_whole(damage):
    generator = random.Random(0)

    def some(count):
        return [f"w{generator.randrange(300)}" for _ in range(count)]

    reference = some(9_000)
    prediction = [new for w in reference for new in generator.choice([[w]] * 20 + [[], some(1), some(2)])]
    end, inserted = {"none": (0, 0), "lost": (2_500, 0), "added": (0, 2_500), "garbled": (1_500, 1_200)}[
        damage
    ]
    prediction[1_200 : 1_200 + end] = some(inserted)
    assert len(list(alignment.independent_slices(reference, prediction))) > 1
    texts = " ".join(reference), " ".join(prediction)
    result = scores(texts, normalizer="none")
    errors = result["substitutions"] + result["deletions"] + result["insertions"]
    assert errors == result["worst"][0]["errors"] == Levenshtein.distance(reference, prediction)
    assert result["cer"] == pytest.approx(100 * Levenshtein.distance(*texts) / len(texts[0]), rel=0.02)


@settings(max_examples=100)
@given(*[st.lists(st.sampled_from("ab"), max_size=80)] * 2)
def test_the_pieces_of_an_alignment_hold_every_word(reference, prediction):
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"_FIRST_WINDOW": 6, "_WIDE_WINDOW": 12, "_LEAD_WORDS": 4}.items():
            patch.setattr(alignment, name, size)
        stretches = alignment.align_words(reference, prediction)
    assert [word for stretch in stretches for word in stretch.reference] == reference
    assert [word for stretch in stretches for word in stretch.prediction] == prediction


def test_english_stays_whispers():
    text = "Two five mm, it's one dollar at 10:30"
    assert normalized_words(text, "english") == EnglishTextNormalizer()(text).split()


def test_terms_follow_the_languages_case_and_keep_signs(tmp_path):
    (tmp_path / "terms.txt").write_text("Işık\n-5\n", encoding="utf-8")
    result = score_terms([Utterance("", "ışık -5", "IŞIK 5", "tr")], read_terms(tmp_path / "terms.txt"))
    assert result["num_occurrences"] == 2 and [missed["term"] for missed in result["missed"]] == ["-5"]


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


def test_bleu_and_chrf_are_sacrebleus_and_cover_only_translations():
    pairs = [
        ("The cat sat on the mat, then left.", "The cat sat on a mat, then left"),
        ("Go on now.", "Go on now."),
    ]
    utterances = [Utterance("", *pair, "en", is_translation=True) for pair in pairs]
    result = score([*utterances, Utterance("", "not translated", "wrong", "en")])
    predictions, references = [pair[1] for pair in pairs], [[pair[0] for pair in pairs]]
    assert result["bleu"] == pytest.approx(sacrebleu.corpus_bleu(predictions, references).score, abs=1e-3)
    assert result["chrf"] == pytest.approx(sacrebleu.corpus_chrf(predictions, references).score, abs=1e-3)
    assert "bleu" not in score([Utterance("", "a", "a", "en")])


@pytest.mark.parametrize(
    ("language", "text"), [("zh", "我们今天去公园散步"), ("ja", "きょうはこうえんにいきます")]
)
def test_bleu_splits_unspaced_languages(language, text):
    assert 70 < score([Utterance("", text, text[:-1], language, is_translation=True)])["bleu"] < 100
