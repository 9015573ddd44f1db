"""A small Canary that was trained from scratch, through the commands and the Python API."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet

import nemo_like
from nemo_like import InputError
from nemo_like.data.cuts import slots_of, with_fields
from nemo_like.data.dataset import collate, tokenize
from nemo_like.data.sources import read_rows
from nemo_like.text.canary import CanaryPrompt
from tests.helpers import (
    RATE,
    assert_close,
    sound,
)


def test_one_model_learns_to_transcribe_and_translate(canary_run, cli):
    code, out, _ = cli("evaluate", *canary_run, "--json")
    scores = json.loads(out)
    assert (code, scores["wer"], scores["bleu"], scores["chrf"], scores["num_translations"]) == (
        0,
        0,
        100,
        100,
        16,
    )
    assert "BLEU     100.00" in cli("evaluate", *canary_run)[1]


def test_slots_come_from_flags_and_keywords(canary, canary_run, cli):
    run, audio = canary_run[0], canary_run[1].with_name("1.wav")
    assert canary.transcribe(audio, language="en", target_language="de", pnc=True).text == "Nein."
    assert cli("transcribe", run, audio, "--language", "EN", "--slot", "pnc=Yes")[:2] == (0, "No.\n")
    code, _, err = cli("transcribe", run, audio)
    assert code == 1 and "1.wav: it has no language" in err and "source_lang" in err and "de en" in err
    for slot in ("pnc=perhaps", "punctuation=no", "beam=3", "pnc"):
        assert cli("transcribe", run, audio, "--language", "en", "--slot", slot)[0] == 2
    with pytest.raises(InputError, match="Shorten its context"):
        canary.transcribe(audio, language="en", decodercontext="No. " * 200)


@pytest.fixture(scope="module")
def encoder(canary_run):
    return nemo_like.load(canary_run[0], device="cpu").network.encoder.requires_grad_(False)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 200) | st.integers(2_000, 20_000), min_size=2, max_size=3))
def test_padding_never_changes_a_clips_result(encoder, lengths):
    def encode(clips):
        return encoder(*encoder.extract(*collate(clips, 0.0, torch.float32), "fit"))

    clips = [sound(length / RATE, seed) for seed, length in enumerate(lengths)]
    together, sizes = encode(clips)
    for row, clip in enumerate(clips):
        alone, [size] = encode([clip])
        assert_close(together[row, : sizes[row]], alone[0, :size])


def test_long_audio_is_chunked_at_30_to_40_seconds(canary):
    assert canary.prompt.chunk_seconds == (30, 40)
    assert canary.transcribe(sound(41), RATE, language="en").language == "en"


def test_overrides_displace_a_rows_task_target_and_supervision_language(canary, canary_run):
    cut = read_rows(canary_run[1], with_text=True)[-1].cut
    cut.supervisions[0].language = "unknown"
    assert tokenize(cut, canary.tokenizer, canary.prompt).transcript == canary.tokenizer.encode(
        "Eine Hälfte?"
    )
    assert nemo_like.transcribe(canary, CutSet.from_cuts([cut]), task="asr")[0]["pred_text"] == "One half?"
    first = CanaryPrompt(canary.tokenizer, languages=["en", "de"])
    assert first.resolve(slots_of(with_fields(cut, taskname="asr"), {"target_lang": "de"}))["task"] is None
