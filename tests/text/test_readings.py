import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from nemo_like.text.languages import guess_language
from nemo_like.text.metrics import Utterance, count_errors, words_of
from nemo_like.text.readings import WordLattice

SAME = """
en | at 10:30 | at ten thirty
en | at 10:00 AM | at ten a.m.
en | at 10:00 a.m. | at 10am
en | at 9:05 | at nine oh five
en | at 7:00 | at seven o'clock
en | at 10:30 | at 10.30
en | at 3:30 PM | at half past three p m
en | it costs $1 | it costs one dollar
en | $13.60 | thirteen dollars and sixty cents
en | $13.60 | 13 dollars 60
en | $5.00 | 5 dollars
en | $0.50 | fifty cents
en | £2.5 million | two point five million pounds
en | $5M | five million dollars
en | 5,000,000 people | 5 million people
en | €1,250 | one thousand two hundred and fifty euros
en | 380,284 | three hundred and eighty thousand two hundred and eighty four
en | 105 men | a hundred and five men
en | a hundred and five | one hundred five
en | between 100 and 200 | between one hundred and two hundred
en | in 1836 the | in eighteen thirty-six the
en | in 2005 | in two thousand and five
en | 1,500 mg | fifteen hundred milligrams
en | the 1990s | the nineteen nineties
en | the 21st | the twenty-first
en | March 3 | March third
en | March 3 | March 3rd
en | -5 degrees | minus five degrees
en | −5 °C | negative five degrees Celsius
en | 0.5 mL | point five millilitres
en | .5 | 0.5
en | 3.05 | three point oh five
en | 1½ cups | one and a half cups
en | 3/4 inch | three quarters inch
en | 120/80 | one twenty over eighty
en | 24/7 | twenty four seven
en | 5-10% | five to ten per cent
en | 1914-1918 | nineteen fourteen to nineteen eighteen
en | a 20mm stent | a twenty millimetre stent
en | 5 mg/kg | five milligrams per kilogram
en | 50 km/h | fifty kilometres per hour
en | take 2 5 mg tablets | take two five milligram tablets
en | (555) 123-4567 | five five five one two three four five six seven
en | 555-123-4567 | 5551234567
en | 102762 | ten twenty seven sixty two
en | 007 | double oh seven
en | g m e f three nine | GMEF 39
en | one two three | 1-2-3
en | C++ and C# | c plus plus and c sharp
en | R&D | r and d
en | COVID-19 | covid nineteen
en | bob@example.com | bob at example dot com
en | Um, he's gone, isn't he? Mm. | he has gone is not he
en | Dr. Lee of Elm St. | doctor Lee of Elm Street
en | the U.S. e-mail | the US email
en | a grey café | a gray cafe
en | a 100 mg dose | a hundred milligram dose
en | 5'10" | five foot ten
en | "room 5" | 'room 5'
en | No. 5 | number five
en | Henry VIII | Henry the eighth
en | 12/05/2026 | 12-5-2026
de | 10:30 Uhr | zehn Uhr dreißig
es | 1,000 | mil
vi | hoà | hòa
en | well - five | well, five
de | -5 Grad | minus fünf Grad
de | 1.000,50 | 1000,50
de | 2,5 % | zwei Komma fünf Prozent
de | 25 € | fünfundzwanzig Euro
de | am 3. Mai | am dritten Mai
de | 100 km | hundert Kilometer
de | STRASSE | Straße
fr | 1 000 000 | un million
fr | 80 cœurs | quatre-vingts coeurs
fr | ETAT | état
es | 21 años | veintiún años
ru | ещё 5 км | еще пять километров
ru | за́мок | замок
el | ΟΔΟΣ | οδός
tr | Işık İzmir | ışık izmir
tr | %50 | yüzde elli
ro | şi ţara | și țara
fa | علي كتاب ۱۲۳ | علی کتاب 123
fa | می\u200cروم | می روم
fa | می\u200cروم | میروم
ar | كَتَبَ الـــولد ٣ | كتب الولد 3
ar | أحمد | احمد
he | שָׁלוֹם | שלום
hi | २५ | पच्चीस
ml | അവൻ അവർ | അവന്\u200d അവര്\u200d
th | ๑๒ | 12
zh | 2020年涨了50% | 二零二零年涨了百分之五十
zh | 气温-5度 | 气温零下五度
ja | ２５人 | 二十五人
"""
DIFFERENT = """
en | it costs one dollar | it costs one
en | $5 | 5
en | $5 | €5
en | $2.50 | $250
en | $2.50 | $2.05
en | 50% | 50
en | a 20 mm stent | a 20 stent
en | a twenty mm stent | a twenty stent
en | 5 mg | 5 mcg
en | 5 mg | five grams
en | 5 mW | 5 MW
en | 5 °C | 5 °F
en | two tonnes | two tons
en | take two five milligram tablets | take twenty five milligram tablets
en | take two five milligram tablets | take 25 mg tablets
en | take two fifty milligram tablets | take 250 mg tablets
en | take 20 5 mg tablets | take 25 mg tablets
en | take 1-2 tablets | take 12 tablets
en | pages 1-2 | pages 12
en | take 2 100 mg tablets | take two hundred mg tablets
en | a 5 um filter | a 5 filter
en | 6" | 6'
en | 12.50 | 1250
en | 1/11/2026 | 11/1/2026
en | 192.168.1.11 | 192.168.11.1
en | one one | eleven
en | 1.5 | 15
en | 1.5 | 1 5
en | 1/2 | 1 2
en | 1½ | 11/2
en | 10² | 102
en | 1,000 | 1.000
en | 007 | 7
en | 20:05 | twenty five
en | 10:30 | 10:13
en | 10 AM | 10 PM
en | the 3rd | the 3
en | -5 degrees | 5 degrees
en | -$5 | $5
en | +5 | -5
en | < 5 | > 5
en | type O- | type O
en | C++ and C# | C and C
en | it's | its
en | he is | he has
en | uh-huh | uh-uh
de | -5 Grad | 5 Grad
de | 1,5 | 15
de | 1.000 | 1,000
de | um drei | drei
de | Maße | Masse
de | schön | schon
el | πότε | ποτέ
tr | SIK | sik
ar | على | علي
ar | أن | إن
ru | мой | мои
hi | काम | कम
zh | 气温-5度 | 气温5度
"""
PIECES = [*"015.,-:/$% x(", "000", "19", " mm", " million", "th", "s", " five", " a", "'s", "語", "½", "é"]
TEXTS = st.text(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def rows(table):
    return [tuple(line.split(" | ")) for line in table.strip().splitlines()]


def errors(reference, prediction, language="en"):
    return count_errors(*words_of(Utterance("", reference, prediction, language), "auto"))


@pytest.mark.parametrize(("language", "one", "other"), rows(SAME))
def test_two_ways_to_write_the_same_speech_are_equal(language, one, other):
    assert errors(one, other, language)[0] == errors(other, one, language)[0] == 0


@pytest.mark.parametrize(("language", "one", "other"), rows(DIFFERENT))
def test_a_real_difference_is_an_error(language, one, other):
    assert errors(one, other, language)[0] and errors(other, one, language)[0]


def test_the_shared_cases(test_data):
    with (test_data / "cases/scoring.tsv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            num_errors, _ = errors(row["reference"], row["prediction"], row["lang"])
            assert ("error" if num_errors else "same") == row["right"], row


@pytest.mark.parametrize(
    "reference", ["four one five five five five oh one two three", "4155550123", "415-555-0123"]
)
@pytest.mark.parametrize(
    "prediction",
    [
        "four one five five nine five zero one two three",
        "4155950123",
        "(415) 595-0123",
        "4 1 5 5 9 5 0 1 2 3",
    ],
)
def test_one_wrong_digit_in_ten_is_one_error_in_ten_words(reference, prediction):
    assert errors(reference, prediction) == (1, 10)


def test_a_wrong_number_is_one_error_in_either_form():
    assert errors("25 mg", "twenty six milligrams") == (1, 2)
    assert errors("twenty five milligrams", "26 mg") == (1, 3)
    assert errors("$5", "five euros") == (1, 2)


def test_numbers_are_read_all_through_a_long_text():
    reference = " ".join(f"it was {number} again" for number in range(20, 30)) + " "
    names = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    prediction = " ".join(f"it was twenty {name} again" for name in names) + " "
    assert errors(reference * 80, prediction * 80) == (0, 3200)


@settings(max_examples=300)
@given(TEXTS, TEXTS, st.sampled_from(["en", "de", "zh", "ru", "ar", "tw", None]))
def test_a_prediction_changes_no_reference_and_no_reading_adds_errors(reference, prediction, language):
    words, closest = words_of(Utterance("", reference, prediction, language), "auto")
    assert words_of(Utterance("", reference, reference, language), "auto") == (words, words)
    written = WordLattice(prediction, language or guess_language(reference)).words
    assert Levenshtein.distance(words, closest) <= Levenshtein.distance(words, written)
    assert all(word.strip() for word in words + closest)


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("b a o e five three", "en"),
        ("The café in İzmir is shut", "en"),
        ("take 5 μg", "en"),
        ("Wir kommen um drei", "de"),
        ("Işık yandı", "tr"),
        ("今日は晴れ", "ja"),
        ("Мы хотим", "ru"),
        ("Ɛyɛ papa", None),
    ],
)
def test_a_reference_with_no_language_shows_its_own(text, language):
    assert guess_language(text) == language
