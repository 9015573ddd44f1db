import numpy as np
import pytest

import nemo_like
from nemo_like import InputError
from nemo_like.inference import decode
from nemo_like.text.alignment import matching_pairs
from nemo_like.text.metrics import Utterance, score
from nemo_like.text.normalizers import basic
from nemo_like.text.subtitles import parse_cues
from tests.helpers import DEMO, RATE, read_jsonl, sound, write_rows, write_wav


def test_a_path_samples_and_a_list_agree(model, tmp_path):
    path = write_wav(tmp_path / "a.wav", sound(1))
    expected = model.transcribe(path)
    assert expected.text and model.transcribe(sound(1), RATE) == expected
    assert model.transcribe([str(path), (sound(1), RATE)]) == [expected, expected]
    assert model.transcribe([]) == []


@pytest.mark.parametrize("window", ["fit", "full"])
@pytest.mark.parametrize("beam", [1, 3])
def test_a_clip_gets_the_same_text_alone_and_in_any_batch(model, window, beam):
    model.window = window
    clips = [sound(seconds, seed) for seed, seconds in enumerate([1, 45, 0.01, 7, 3])]
    alone = [model.transcribe(clip, RATE, beam=beam, batch_size=1) for clip in clips]
    assert len({transcript.text for transcript in alone}) > 2
    for size in (2, 16):
        assert model.transcribe(clips, RATE, beam=beam, batch_size=size) == alone


def test_suppressed_tokens_are_never_written(model):
    text = model.transcribe(sound(1), RATE).text
    letter = next(character for character in text if character.isascii() and character.isalnum())
    model.suppressed_tokens += model.tokenizer.encode(letter)[1:]
    assert letter not in model.transcribe(sound(1), RATE).text


def test_reaching_the_token_limit_is_reported(model, tmp_path, caplog):
    model.suppressed_tokens.append(model.tokenizer.eos_id)
    [result] = nemo_like.transcribe(model, write_wav(tmp_path / "a.wav", sound(1)))
    assert result["truncated"] and "a.wav: the text stops before the speech does" in caplog.text


def test_a_rows_language_applies_unless_a_flag_overrides_it(model, tmp_path, monkeypatch):
    write_wav(tmp_path / "a.wav", sound(1))
    fields = [
        {"lang": "de"},
        {"source_lang": "ja", "target_lang": "en"},
        {"source_lang": "tw", "target_lang": "tw"},
    ]
    path = write_rows(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav"} | row for row in fields])
    monkeypatch.setattr(decode, "_MAX_RETRY_BEAM_SECONDS", 0)
    prompts, search = [], decode.search
    monkeypatch.setattr(decode, "search", lambda d, **k: prompts.extend(k["prompts"]) or search(d, **k))
    assert [result.get("language") for result in nemo_like.transcribe(model, path)] == ["de", "ja", None]
    assert [result["language"] for result in nemo_like.transcribe(model, path, language="hi")] == ["hi"] * 3
    translate = model.tokenizer.token_id("<|translate|>")
    assert [translate in prompt for prompt in prompts] == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["gone.wav"], {}, "gone.wav does not exist"),
        ([sound(1)], {}, "need their rate"),
        ([[sound(1), np.zeros(0)], RATE], {}, r"audio\[1\]: .*no samples"),
        ([np.zeros((2, 2, 2)), RATE], {}, "not audio"),
        ([sound(1), RATE], {"language": "xx"}, "model lacks"),
        ([sound(1), RATE], {"target_language": "de"}, "cannot translate into de"),
        ([sound(1), RATE], {"beam": 0}, "beam cannot be 0"),
        ([sound(1), RATE], {"batch_size": 0}, "batch size cannot be 0"),
        ([sound(1), RATE], {"precision": "fp8"}, "Choose from"),
    ],
)
def test_bad_arguments(model, arguments, options, message):
    with pytest.raises(InputError, match=message):
        model.transcribe(*arguments, **options)


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"precision": "fp16"}, {"beam": 4}])
def test_other_precisions_and_a_beam_hear_a_plain_sentence(whisper_tiny, options):
    row = next(row for row in read_jsonl(DEMO / "train.jsonl") if "go home" in row["text"])
    text = whisper_tiny.transcribe(DEMO / row["audio_filepath"], **options).text
    assert text.endswith("can go home when the transport arrives.")


def test_a_long_recording_loses_no_words_and_times_them(test_data, chapter_transcript):
    folder = test_data / "speech/long"
    cues = parse_cues((folder / "chapter.srt").read_text(), "chapter.srt")
    transcript = chapter_transcript
    scores = score([Utterance("", " ".join(cue.text for cue in cues), transcript.text, "en")], "english")
    assert scores["wer"] < 6.3 and scores["insertions"] + scores["deletions"] < 0.03 * scores["num_words"]
    words = [word for segment in transcript.segments for word in segment.words]
    truth = [(word, cue) for cue in cues for word in cue.text.split()]
    pairs = matching_pairs([basic(word.word).strip() for word in words], [word for word, _ in truth])
    timed = [
        truth[j][1].start - 0.5 <= words[i].start <= words[i].end <= truth[j][1].end + 0.5 for i, j in pairs
    ]
    assert len(timed) > 650 and np.mean(timed) > 0.99


def test_a_long_recording_with_no_speech_is_decoded_only_if_it_is_pitched(model):
    loud = np.random.default_rng(0).normal(0, 0.1, 40 * RATE)
    knock = np.concatenate([0.01 * loud, sound(0.05), 0.01 * loud])
    assert [bool(t.text) for t in model.transcribe([loud, knock, sound(31)], RATE)] == [False, False, True]


def test_silence_has_no_text_but_still_a_language(model):
    for seconds in (2, 90):
        found = model.transcribe(np.zeros(seconds * RATE), RATE, timestamps="word")
        assert (found.text, found.segments, found.truncated) == ("", (), False) and found.language
        assert list(model.stream(np.zeros(seconds * RATE), RATE)) == []
