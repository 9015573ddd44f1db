import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.errors import InputError
from nemo_like.text import glossary
from nemo_like.text.glossary import read_glossary, split_sentences


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8", seed=0):
        (tmp_path / "terms.txt").write_bytes(text.encode(encoding))
        return read_glossary(tmp_path / "terms.txt", seed)

    return run


def written(entries):
    return [entry.written for entry in entries]


def test_a_line_is_a_term_a_sentence_or_a_carrier(read):
    found = read(
        "# Drugs\nmetformin\nAcme Inc.\nYahoo!\nC#\n\n- New York\n2. GPT-4o\nHbA1c, eGFR; 1,000 mg\n"
        "metformin\nStop it.\nShe takes metformin, twice a day.\nShe was given {} at noon.\n"
    )
    terms = "metformin|Acme Inc.|Yahoo!|C#|New York|GPT-4o|HbA1c|eGFR|1,000 mg"
    assert written(found.terms) == terms.split("|")
    assert written(found.sentences) == ["Stop it.", "She takes metformin, twice a day."]
    assert found.carriers == ["She was given {} at noon."]
    assert found.terms[1].where.endswith("terms.txt line 3")


def test_a_respelling_is_spoken_wherever_its_term_is_written(read):
    found = read("Siobhan\nSiobhan = shiv-AWN\nnginx = engine x\nNginx is what Siobhan runs, not Siobhana.\n")
    assert [term[:2] for term in found.terms] == [("Siobhan", "shiv-awn"), ("nginx", "engine x")]
    assert found.sentences[0][:2] == (
        "Nginx is what Siobhan runs, not Siobhana.",
        "engine x is what shiv-awn runs, not Siobhana.",
    )


def test_wrapped_text_is_split_into_sentences(read):
    found = read(
        "Dr. Okonkwo saw the patient at 3 p.m. and started\nmetformin, 0.5 g a day. Was that enough? The\n"
        'nurse said "Hardly." We raised it.\n\n今日は晴れです。明日は雨です。\n'
    )
    assert not found.terms
    assert written(found.sentences) == [
        "Dr. Okonkwo saw the patient at 3 p.m. and started metformin, 0.5 g a day.",
        "Was that enough?",
        'The nurse said "Hardly."',
        "We raised it.",
        "今日は晴れです。",
        "明日は雨です。",
    ]


def test_a_list_of_long_terms_is_not_taken_for_wrapped_text(read):
    terms = ["chronic obstructive pulmonary disease", "transient ischaemic attack", "atrial fibrillation"]
    for last in ("", "{} was ruled out on Monday.", "vitamin K def. bleeding"):
        assert written(read("\n".join([*terms, last])).terms)[:3] == terms


def test_a_name_may_end_with_a_dot(read):
    names = ["St. Jude Medical Inc.", "Banco Santander de Chile S.A.", "Acme, Inc.", "Star Wars: Andor"]
    found = read("\n".join([*names, "She takes vitamin D."]))
    assert written(found.terms) == names and not found.headings and len(found.sentences) == 1


def test_a_definition_is_neither_a_part_of_its_term_nor_a_way_to_say_it(read):
    found = read(
        "Metformin: a drug for diabetes\nIstio - a service mesh\nSiobhan (shiv-awn)\nkidney disease (CKD)\n"
        "MI = myocardial infarction\nk8s = kubernetes\nThe trial had n = 40 in each arm.\nNote: it hurts.\n"
    )
    said = {term: term for term in ("Metformin", "Istio", "Siobhan", "kidney disease", "CKD", "MI")}
    assert dict(term[:2] for term in found.terms) == said | {"k8s": "kubernetes"}
    sentences = [
        "a drug for diabetes",
        "a service mesh",
        "The trial had n = 40 in each arm.",
        "Note: it hurts.",
    ]
    assert written(found.sentences) == sentences
    assert written(read("Helm: A package manager.\nIstio: A service mesh.\n").terms) == ["Helm", "Istio"]


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(["We", "met", "Dr.", "Ng,", "today.", "why?", '"Go."', "3.5"]),
        min_size=1,
        max_size=150,
    )
)
def test_splitting_loses_no_word_and_leaves_no_sentence_too_long_for_a_clip(words):
    sentences = list(split_sentences(" ".join(words)))
    assert " ".join(sentences).split() == words
    assert all(1 <= len(sentence.split()) <= 40 for sentence in sentences)


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace("\n", "\r"), "utf-16"),
        (lambda text: text.replace("\n", " \t\n\n").replace("San ", "San\xa0"), "utf-8"),
        (lambda text: text.replace("é", "e\u0301").replace("Dob", "\x1b[1mDob\xad"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(change, encoding, read):
    found = read(change("San José\nDobryna = doe-breena\nWe sailed at dawn.\n"), encoding)
    assert [term[:2] for term in found.terms] == [("San José", "San José"), ("Dobryna", "doe-breena")]
    assert written(found.sentences) == ["We sailed at dawn."]


@pytest.mark.parametrize("text", ["", " \n\n", "# Terms\n---\n", "Say {} again.\n"])
def test_an_empty_list_is_refused(text, read):
    with pytest.raises(InputError, match=r"terms.txt has no terms or sentences. Write one on each line"):
        read(text)


@pytest.mark.parametrize(("line", "noun"), [("term{}", "terms"), ("This is the line {} of it.", "sentences")])
def test_text_above_the_limit_is_sampled_from_the_whole_file(line, noun, read, monkeypatch, caplog):
    monkeypatch.setattr(glossary, f"MAX_{noun.upper()}", 100)
    text = "\n".join(map(line.format, range(400)))
    kept, again, other = (written(getattr(read(text, seed=seed), noun)) for seed in (0, 0, 1))
    quarters = [int(re.search(r"\d+", entry)[0]) // 100 for entry in kept]
    assert len(kept) == 100 and kept == again != other
    assert all(15 <= quarters.count(quarter) <= 35 for quarter in range(4))
    assert f"has 400 {noun}, and the limit is 100" in caplog.text


def test_markdown_loses_its_marks(tmp_path):
    (tmp_path / "notes.md").write_text(
        "# Setup\n\n```sh\nrm -r old\n```\n* **kubectl**\n* `max_steps`\n\n| a | b |\n![A map](map.png)\n"
        "> Ask _Siobhan_ for [the chart](https://example.org/chart).\n"
    )
    found = read_glossary(tmp_path / "notes.md")
    assert written(found.terms) == ["kubectl", "max_steps"] and found.terms[0].where.endswith("line 6")
    assert written(found.sentences) == ["Ask Siobhan for the chart."]


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", b'{"text": "yes"}\n'), ("a.docx", b"PK\x03\x04")])
def test_a_file_that_is_not_plain_text_is_refused(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=r"is not plain text. Save its terms or sentences as a .txt file"):
        read_glossary(tmp_path / name)
