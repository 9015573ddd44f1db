import re
from collections import Counter

import pytest

from nemo_like import Synthesizer
from nemo_like.text.glossary import SLOT, Entry, Glossary, read_glossary
from nemo_like.training.script import (
    CARRIERS_FOLDER,
    PARTS,
    shipped_carriers,
    with_headings_as_sentences,
    write_script,
)

VOCABULARY = ["Dinner", "Diner", "Dinar", "China", "Table"]


def script(terms=(), sentences=(), carriers=(), language="en", seed=0, synthesizer=Synthesizer):
    entries = [
        [Entry(*(text if isinstance(text, tuple) else (text, text)), "") for text in own]
        for own in (terms, sentences)
    ]
    return write_script(Glossary(*entries, list(carriers)), synthesizer(language, []), VOCABULARY, len, seed)


def mentions(lines, term):
    return sum(line.written.count(term) for line in lines)


@pytest.mark.parametrize("language", [path.stem for path in CARRIERS_FOLDER.iterdir()])
def test_carriers_are_distinct_and_have_a_slot(language):
    carriers = shipped_carriers(language)
    assert len(set(carriers)) == len(carriers) >= 30 and all(SLOT in carrier for carrier in carriers)


def test_no_sentence_of_the_test_or_of_validation_is_trained_on():
    lines = script(["Xqzzy"]).lines
    train, val, test = ({line.written for line in lines[part]} for part in PARTS)
    assert len(train) > 30 and val and test and not train & (val | test) and not val & test


@pytest.mark.parametrize(("num_terms", "fewest", "most"), [(3, 60, 62), (30, 24, 26), (200, 24, 26)])
def test_every_term_is_said_often_enough_however_many_there_are(num_terms, fewest, most):
    terms = [f"Q{number:03}x" for number in range(num_terms)]
    lines = script(terms).lines
    assert all(fewest <= mentions(lines["train"], term) <= most for term in terms)
    assert all(mentions(lines["test"], term) >= 3 for term in terms) and len(lines["val"]) < 130


def test_a_respelling_is_spoken_and_the_term_is_written_as_it_is():
    lines = script([("nginx", "engine x")]).lines["train"]
    assert all(line.written.replace("nginx", "engine x") == line.spoken for line in lines)
    assert mentions(lines, "nginx") >= 60


def test_near_misses_are_trained_as_themselves_but_never_a_homophone():
    words = Counter(
        word for line in script(["Dinah"]).lines["train"] for word in VOCABULARY if word in line.written
    )
    assert words["China"] and words["Dinner"] and not words["Dinar"]


@pytest.mark.parametrize("seed", range(5))
def test_invented_words_start_as_a_term_does_and_sound_unlike_it(seed):
    glossary = Glossary([Entry("Lake Timaeus", "Lake Timaeus", "")], [], [])
    vocabulary = ["stable", "climaxes", "animals", "optimaus", "clothes", "blake"]
    lines = write_script(glossary, Synthesizer("xx", []), vocabulary, len, seed).lines
    known = {"lake", "timaeus", *vocabulary}
    train, val, test = (
        {word for line in lines[part] for word in re.findall(r"\w+", line.written.lower())} - known
        for part in PARTS
    )
    assert len(train) >= 3 and not val and not test
    assert all(word[0] in "lt" and word != "timaus" for word in train)


def test_no_other_reading_is_an_ordinary_word_or_is_tested():
    class Careless(Synthesizer):
        def other_reading(self, term, generator):
            return generator.choice(["Diner", "Deenah"])

    lines = script(["Dinah"], synthesizer=Careless).lines
    assert any("Deenah" in line.spoken for line in lines["train"])
    assert all(line.spoken.count("Diner") == line.written.count("Diner") for line in lines["train"])
    assert all(line.spoken == line.written for line in lines["test"])


def test_a_language_with_no_carriers_has_lists_and_the_users_own():
    lines = script(["Xqzzy"], carriers=["Ecco {} qui."], language="it").lines["train"]
    assert {"Xqzzy.", "Ecco Xqzzy qui."} <= {line.written for line in lines}


def test_sentences_are_trained_as_written_and_their_rare_words_are_tested():
    found = script(sentences=["so we go to kubectl", "Is it up?"])
    assert {line.written for line in found.lines["train"]} >= {"so we go to kubectl", "Is it up?"}
    assert found.terms == ["kubectl"] and mentions(found.lines["test"], "kubectl") >= 3


def test_a_documents_headings_do_not_take_the_place_of_its_jargon(tmp_path):
    (tmp_path / "notes.txt").write_text(
        "Discharge summary\n\nIntroduction\nShe was given empagliflozin.\n\n12\n\nTirzepatide\n\nIt helped.\n"
    )

    def count_tokens(word):
        return 4 if word.lower() in ("empagliflozin", "tirzepatide") else 1

    glossary = with_headings_as_sentences(read_glossary(tmp_path / "notes.txt"), count_tokens)
    found = write_script(glossary, Synthesizer("en", []), VOCABULARY, count_tokens, 0)
    assert found.terms == ["Tirzepatide", "empagliflozin"]
    assert [one.written for one in glossary.sentences][2:] == ["Discharge summary", "Introduction"]


def test_the_seed_fixes_the_script():
    assert script(["Dinah"]) == script(["Dinah"]) != script(["Dinah"], seed=1)
