import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like.align import cut_into_spans
from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.text.alignment import match_words
from nemo_like.text.segments import Word
from nemo_like.text.words import cut_into_words
from tests.helpers import DEMO, RATE, read_jsonl, sound, write_rows, write_wav

SENTENCES = [
    "The harbour lights were burning late, that night.",
    "Nobody on the quay had seen McAllister's boat!",
    "“Twenty years,” said the old keeper quietly.",
    "A cold wind came over the breakwater at dawn.",
]
ASIDE = "sorry let me just turn the page here"


def excerpts(written, spoken, longest=6, language="en"):
    """Each spoken sentence is followed by a pause."""
    heard, time = [], 1.0
    for sentence in spoken:
        for word in cut_into_words(f" {sentence.lower()}"):
            heard.append(Word(time, time + 0.3, word, 1))
            time += 0.3
        time += 0.6
    matches = match_words(" ".join(written), heard, language)
    return cut_into_spans(matches, (0, time), lambda words: words[-1].end - words[0].start <= longest)


def kept(found):
    return " ".join(excerpt.text for excerpt in found if excerpt.reason is None)


@pytest.mark.parametrize("place", range(5))
@pytest.mark.parametrize("extra", ["CHAPTER II.", "Preface", "This line of the text was never read aloud."])
def test_unspoken_text_and_untranscribed_speech_are_dropped_alone(place, extra):
    found = excerpts([*SENTENCES[:place], extra, *SENTENCES[place:]], SENTENCES)
    assert kept(found) == " ".join(SENTENCES)
    assert [(e.reason, e.text) for e in found if e.reason] == [("text not spoken", extra)]
    found = excerpts(SENTENCES, [*SENTENCES[:place], ASIDE, *SENTENCES[place:]])
    [aside] = [excerpt for excerpt in found if excerpt.reason]
    assert kept(found) == " ".join(SENTENCES) and (aside.reason, aside.heard) == (
        "speech not in the text",
        ASIDE,
    )
    assert all(e.end < aside.start or e.start > aside.end for e in found if e is not aside)


def test_mishearing_is_not_disagreement_but_another_sentence_is():
    misheard = [
        "the harbor light were burning late that night",
        "no body on the key had seen mack alistair's boat",
    ]
    assert kept(
        excerpts(SENTENCES, [*misheard, "20 years said old keeper quietly", SENTENCES[3]])
    ) == " ".join(SENTENCES)
    found = excerpts(SENTENCES, [SENTENCES[0], ASIDE, *SENTENCES[2:]])
    assert [(e.reason, e.text) for e in found if e.reason] == [("text and speech differ", SENTENCES[1])]


def test_an_unspaced_script_keeps_its_own_text():
    written = ["今日は天気がいいですね。", "第二章、港の朝", "明日は雨が降るそうです。"]
    found = excerpts(["".join(written)], ["今日は天気が良いですね", "明日は雨が降るそうです"], language="ja")
    assert [(e.text, e.reason is None) for e in found] == list(zip(written, [True, False, True], strict=True))


@given(*[st.lists(st.sampled_from([*SENTENCES, ASIDE, "the", "—"]), max_size=6)] * 2, st.floats(0.2, 9))
def test_all_text_is_kept_or_reported_and_windows_never_overlap(written, spoken, longest):
    found = excerpts(written, spoken, longest)
    assert " ".join(excerpt.text for excerpt in found).split() == " ".join(written).split()
    windows = [excerpt for excerpt in found if excerpt.reason is None]
    assert all(0 <= w.start < w.end <= w.start + longest + 1.001 and w.text for w in windows)
    assert all(before.end <= after.start for before, after in itertools.pairwise(windows))


def test_the_command_writes_a_manifest_that_points_into_the_recording(cli, tmp_path):
    rows = read_jsonl(DEMO / "train.jsonl")[:14:2]
    clips = [np.pad(from_array(*read_audio(DEMO / row["audio_filepath"])), RATE // 5) for row in rows]
    path, ends = (
        write_wav(tmp_path / "ward.wav", np.concatenate(clips)),
        np.cumsum([len(c) / RATE for c in clips]),
    )
    texts = ["THE MORNING ROUND", *(row["text"] for index, row in enumerate(rows) if index != 3)]
    row = {"audio_filepath": "ward.wav", "text": "\r\n".join(texts), "speaker": "Ama"}
    data = write_rows(tmp_path / "m.jsonl", [row, row | {"text": " "}])
    out = tmp_path / "out/train.jsonl"
    code, printed, err = cli("align", "openai/whisper-tiny", data, out, "--max-seconds", 9, "--json")
    report, windows = json.loads(printed), read_jsonl(out)
    assert code == 1 and "row 2: its transcript is empty" in err and report["num_failed"] == 1
    assert report["kept_hours"] == pytest.approx(sum(w["duration"] for w in windows) / 3600, abs=1e-6)
    assert report["kept_percent"] > 55 and "THE MORNING ROUND" in report["dropped"][0]["text"]
    for window in windows:
        assert window["text"] in " ".join(texts[1:]) and window["duration"] <= 9
        assert (window["audio_filepath"], window["lang"], window["speaker"]) == (str(path), "en", "Ama")
        assert window["offset"] + window["duration"] < ends[2] + 0.3 or window["offset"] > ends[3] - 0.3


def test_a_transcript_of_something_else_writes_nothing_and_inputs_are_safe(cli, tiny, tmp_path):
    path = write_wav(tmp_path / "a.wav", sound(1))
    (tmp_path / "a.txt").write_text(" ".join(SENTENCES))
    code, printed, err = cli("align", tiny, path, tmp_path / "out.jsonl")
    assert code == 1 and "Nothing was kept" in printed and "none of its text matches" in err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.txt", "a.wav"]
    with pytest.raises(nemo_like.InputError, match="is also an input"):
        nemo_like.align(tiny, tmp_path, tmp_path / "a.txt")
