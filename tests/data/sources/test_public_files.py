"""Every public file in the test data is read, or refused for a reason that is true of it."""

import pytest

import nemo_like
from tests.data.corpora import rows_of

FIXTURES = "manifests/lhotse/test/fixtures/"
NO_TEXT, NO_RECORDING, COMMAND = "no transcript", "has no recording", "--allow-commands"
# The number of rows, their seconds, and what every error says.
EXPECTED = {
    "media/lhotse": (7, 12.2, NO_TEXT),
    "media/wavefile": (9, 77.5, NO_TEXT),
    "media/transcoded/manifest.jsonl": (5, 52.2, None),
    "manifests/kaldi/mini_librispeech": (38, 0, COMMAND),
    "manifests/kaldi/mini_librispeech2": (3, 0, COMMAND),
    "manifests/nemo/mls_pt_final_manifest.json": (198, 0, ".wav does not exist"),
    FIXTURES + "ami/cuts.json": (1, 6, None),
    FIXTURES + "libri/audio.json": (1, 16, NO_TEXT),
    FIXTURES + "libri/cuts.json": (1, 10, None),
    FIXTURES + "libri/cuts_multi.json": (1, 0, "_8ch.wav does not exist"),
    FIXTURES + "libri/cuts_no_feats.json": (1, 10, NO_TEXT),
    FIXTURES + "libri/cuts_no_recording.json": (1, 0, NO_RECORDING),
    FIXTURES + "ljspeech/cuts.json": (2, 3.1, None),
    FIXTURES + "lsmix/cuts.000000.jsonl.gz": (2, 0, NO_RECORDING),
    FIXTURES + "mini_librispeech/lhotse": (38, 0, COMMAND),
    FIXTURES + "mix_cut_test/offseted_audio_cut_manifest.json": (1, 16.7, None),
    FIXTURES + "mix_cut_test/overlayed_audio_cut_manifest.json": (1, 14.4, None),
    FIXTURES + "mix_cut_test/overlayed_cut_manifest.json": (1, 0, NO_RECORDING),
}


@pytest.mark.filterwarnings("ignore:Your manifest was created with Lhotse")
@pytest.mark.parametrize("name", EXPECTED)
def test_public_formats(test_data, name):
    num_rows, seconds, reason = EXPECTED[name]
    report = nemo_like.check(test_data / "formats" / name)
    assert (report["num_rows"], round(3600 * report["hours"], 1)) == (num_rows, seconds)
    errors = [found["message"] for found in report["findings"] if found["severity"] == "error"]
    assert len(errors) == (num_rows if reason else 0) and all(reason in message for message in errors)


def test_supervisions_without_their_recordings(test_data):
    with pytest.raises(nemo_like.InputError, match="recordings are not beside it"):
        rows_of(test_data / "formats" / FIXTURES / "ami/ES2011a_sups.jsonl.gz")


@pytest.mark.parametrize(
    "name", ["an4/test.jsonl", "fsdd/test.jsonl", "multilingual/transcribe.jsonl", "twi", "long"]
)
def test_recorded_speech_has_no_errors(test_data, name):
    assert nemo_like.check(test_data / "speech" / name)["num_errors"] == 0


def test_subtitles_give_the_same_text_as_the_manifest(test_data):
    [timed], [untimed] = (rows_of(test_data / "speech/long" / name) for name in ("", "chapter.jsonl"))
    assert timed.fields["text"] == untimed.fields["text"] and len(timed.cut.supervisions) == 38
