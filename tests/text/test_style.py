import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.text.style import bare_words, casings, is_bare, is_bare_corpus


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("WE CALL IT BEAR", True),
        ("it's three o'clock in the well-known town", True),
        ("up 3.5 percent <UNK> [NOISE]", True),
        ("DIE STRAßE IST LANG", True),
        ("поезд уходит", True),
        ("We call it bear", False),
        ("we call it bear.", False),
        ("yes, we can", False),
        ('he said "go." and left', False),
        ("今天下雨 ok", False),
        ("आज बारिश है", False),
        ("დღეს წვიმს", False),
        ("123", False),
        ("", False),
    ],
)
def test_a_bare_text_has_one_case_and_no_punctuation(text, expected):
    assert is_bare(text) == expected


def test_a_corpus_is_bare_if_nearly_all_its_cased_rows_are():
    assert is_bare_corpus(["go on"] * 19 + ["mr. smith"] + ["今天"] * 50)
    assert not is_bare_corpus(["go on"] * 12 + ["Go on."] * 8)
    assert not is_bare_corpus(["go on"] * 2)


@pytest.mark.parametrize(
    ("word", "language", "expected"),
    [
        ("BBC", "en", ["bbc", "Bbc", "BBC"]),
        ("'TIS", "en", ["'tis", "'Tis", "'TIS"]),
        ("straße", "de", ["straße", "Straße"]),
        ("IŞIK", "tr", ["ışık", "Işık", "IŞIK"]),
        ("istanbul", "tr", ["istanbul", "İstanbul", "İSTANBUL"]),
        ("<UNK>", "en", ["<UNK>"]),
        ("42", "en", ["42"]),
    ],
)
def test_casings_follow_the_language(word, language, expected):
    assert casings(word, language) == expected


@given(st.text("abzßéñσςяıiIİA'-3", min_size=1, max_size=8), st.sampled_from(["en", "tr"]))
def test_every_casing_is_the_same_word(word, language):
    forms = casings(word, language)
    assert forms and all(casings(form, language) == forms for form in forms)


def test_only_closing_marks_are_taken_off():
    assert bare_words("Well, it's 3.5 ... isn't it ?") == ["Well", "it's", "3.5", "isn't", "it"]
