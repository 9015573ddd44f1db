import nemo_like
from tests.helpers import read_jsonl, write_rows


def test_a_thousand_unspoken_terms_leave_ordinary_words_alone(whisper_tiny, test_data):
    chapter, terms = test_data / "speech/long/chapter.jsonl", test_data / "cases/unspoken-terms.txt"
    plain, steered = (nemo_like.evaluate(whisper_tiny, chapter, hotwords=given) for given in ([], terms))
    assert steered["wer"] <= plain["wer"] + 0.5


def test_spoken_names_are_found_and_a_stream_writes_the_same(whisper_tiny, test_data, tmp_path):
    folder = test_data / "speech/librispeech"
    rows = [row for row in read_jsonl(folder / "train.jsonl") if "poyser" in row["text"]]
    rows = [row | {"audio_filepath": str(folder / row["audio_filepath"])} for row in rows[:6]]
    terms = folder / "terms.txt"
    scores = nemo_like.evaluate(
        whisper_tiny, write_rows(tmp_path / "rows.jsonl", rows), terms=terms, hotwords=terms
    )
    assert scores["terms"]["error_rate"] < 35
    path = rows[0]["audio_filepath"]
    whole = whisper_tiny.transcribe(path, hotwords=terms).text
    assert "Poyser" in whole and "".join(whisper_tiny.stream(path, hotwords=terms)) == whole
