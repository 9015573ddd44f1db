"""Case and punctuation for text that has none."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like.data.cuts import text_of, training_texts
from nemo_like.data.sources import read_rows
from nemo_like.text.normalizers import normalized_words
from nemo_like.training.distill import restyle
from tests.helpers import DEMO, make_rows, read_data, read_jsonl, write_rows


def bare_demo(tmp_path, change=str.upper, count=6, **fields):
    rows = [
        row | {"audio_filepath": str(DEMO / row["audio_filepath"]), "text": change(row["text"][:-1])} | fields
        for row in read_jsonl(DEMO / "train.jsonl")[::2]
        if "," not in row["text"] and row["text"].endswith(".")
    ]
    return write_rows(tmp_path / "bare.jsonl", rows[:count])


def trained_texts(model, path, **settings):
    data = read_data(model, path, path, replay=None, join_share=0, **settings)
    batches = list(data.train_dataloader())
    for batch in batches:
        decoded = [model.tokenizer.decode(row) for row in batch.transcript.tolist()]
        assert decoded == [" ".join(training_texts(cut)) for cut in batch.cuts]
    return {text_of(cut): " ".join(training_texts(cut)) for batch in batches for cut in batch.cuts}


@pytest.mark.parametrize("change", [str.upper, str.lower])
def test_a_corpus_with_no_style_is_trained_in_the_models(whisper_tiny, tmp_path, capsys, change):
    texts = trained_texts(whisper_tiny, bare_demo(tmp_path, change))
    assert texts[change("She has taken apixaban since her ablation last spring")].lower().endswith("spring.")
    assert texts[change("Start apixaban tonight and recheck the creatinine on Monday")].endswith(
        " on Monday."
    )
    for given_text, text in texts.items():
        assert text[0].isupper() and not text.isupper()
        assert normalized_words(text, "basic") == normalized_words(given_text, "basic")
    assert capsys.readouterr().err.count("with the starting model's case and punctuation") == 1


def test_a_corpus_too_large_to_restyle_ahead_gets_the_starting_models_style_all_the_same(
    model, manifest, monkeypatch
):
    ahead = trained_texts(model, manifest)
    monkeypatch.setattr(restyle, "_MAX_SECONDS_AHEAD", 0)
    data = read_data(model, manifest, manifest, replay=None, join_share=0)
    model.network.decoder.embedding.data.neg_()
    cuts = [cut for batch in data.train_dataloader() for cut in batch.cuts]
    assert {text_of(cut): training_texts(cut)[0] for cut in cuts} == ahead != {text: text for text in ahead}


@pytest.mark.parametrize(
    ("texts", "fields", "style", "is_restyled"),
    [
        (["go on", "no"], {}, "auto", True),
        (["go on", "no"], {}, "as_written", False),
        (["go on", "no"], {"pnc": "no"}, "auto", False),
        (["go on", "no"], {"lang": "de"}, "model", False),
        (["Go on.", "no"], {}, "auto", False),
        (["Go on.", "no"], {}, "model", True),
        (["はい", "いいえ"], {"lang": "ja"}, "model", False),
    ],
)
def test_which_text_is_restyled(model, tmp_path, texts, fields, style, is_restyled):
    model.new_languages = ("de",)
    path = write_rows(tmp_path / "m.jsonl", [row | fields for row in make_rows(tmp_path, 8, texts)])
    assert bool(read_data(model, path, path, replay=None, style=style).train_style) == is_restyled


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["GO", "we", "can't", "3", "wir", "KÖNNEN", "<unk>"]), min_size=1, max_size=5)
)
def test_restyling_never_changes_a_word(model, canary, manifest, words):
    cut = read_rows(manifest, with_text=True)[0].cut
    cut.supervisions[0].text = " ".join(words)
    for own in (model, canary):
        [texts] = restyle.restyled(own, [cut])
        assert texts is None or [w.rstrip(",.?!;:").lower() for w in texts[0].split() if w not in "?!"] == [
            word.lower() for word in words
        ]


def test_check_names_a_corpus_with_no_style_once(tmp_path):
    kinds = [found["kind"] for found in nemo_like.check(bare_demo(tmp_path))["findings"]]
    assert kinds.count("no_style") == 1
    assert "no_style" not in str(nemo_like.check(bare_demo(tmp_path, lambda text: f"{text}."))["findings"])
