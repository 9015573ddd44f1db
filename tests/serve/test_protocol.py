"""What OpenAI's own client gets, beside what `transcribe` gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types import Model
from openai.types.audio import Transcription, TranscriptionVerbose, TranslationVerbose

import nemo_like
from nemo_like.inference.outputs import format_lines
from nemo_like.inference.transcribe import BatchDecoder
from nemo_like.serve import scheduler
from tests.audio.helpers import call, spoken
from tests.helpers import DEMO, RATE, ROOT, write_wav
from tests.serve.clients import ask, wav

CLIP = DEMO / "audio/test-00-john.opus"


@pytest.fixture(scope="module")
def client(whisper_tiny):
    with (
        nemo_like.serve(whisper_tiny, port=0, block=False) as server,
        openai.OpenAI(base_url=server.url, api_key="any", max_retries=0) as client,
    ):
        yield client


def as_typed(kind, response):
    """The client itself checks nothing. This fails if a field is missing or has another type."""
    return kind.model_validate(response.to_dict(), strict=True)


def test_every_format_has_the_text_and_times_of_transcribe(client, whisper_tiny):
    [expected] = nemo_like.transcribe(whisper_tiny, CLIP, timestamps="word")
    text, content = expected["pred_text"], CLIP.read_bytes()
    plain = as_typed(Transcription, ask(client, ("blob", content), temperature=0.2))
    assert plain.text == text and plain.usage.seconds == np.ceil(len(spoken("test-00-john")) / RATE)
    assert ask(client, ("wrong.mp3", content), response_format="text", language="English") == f"{text}\n"
    for format in ("srt", "vtt"):
        assert ask(client, CLIP, response_format=format).splitlines() == format_lines([expected], format)

    both = ["word", "segment"]
    verbose = ask(client, CLIP, response_format="verbose_json", timestamp_granularities=both)
    verbose = as_typed(TranscriptionVerbose, verbose)
    assert (verbose.text, verbose.language) == (text, "english")
    assert verbose.duration == pytest.approx(len(spoken("test-00-john")) / RATE, abs=0.001)
    assert [(s.start, s.end, s.text.strip()) for s in verbose.segments] == [
        (s["start"], s["end"], s["text"]) for s in expected["segments"]
    ]
    assert [(word.start, word.end, word.word) for word in verbose.words] == [
        (word["start"], word["end"], word["word"]) for s in expected["segments"] for word in s["words"]
    ]
    assert whisper_tiny.tokenizer.decode([token for s in verbose.segments for token in s.tokens]) == text


def test_a_stream_of_a_call_comes_in_pieces_and_joins_to_the_text_of_transcribe(
    client, whisper_tiny, tmp_path
):
    turns = [(0, 0, "test-00-john"), (1, 2, "test-02-cori"), (0, 30, "test-01-john")]
    path = write_wav(tmp_path / "a.wav", call(*((c, start, spoken(name)) for c, start, name in turns)).T)
    *deltas, done = ask(client, path, stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"} and len(deltas) > 1
    assert done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text == whisper_tiny.transcribe(path).text


def test_requests_that_share_a_batch_keep_their_own_options(client, whisper_tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "_GAP_SECONDS", 0.5)
    monkeypatch.setattr(scheduler, "_MAX_GATHERING_SECONDS", 2)
    terms = (DEMO / "terms.txt").read_text().splitlines()
    options = [{}, {"hotwords": terms}, {"prompt": "ALL OF IT IS IN CAPITALS. THE PATIENT IS WELL."}]
    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(lambda own: ask(client, CLIP, extra_body=own).text, options))
    assert served == [whisper_tiny.transcribe(CLIP, **own).text for own in options]
    assert len(set(served)) == 3


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring its own model for this route.
def test_a_translation(client, whisper_tiny):
    german = next((ROOT / "nemo_like/replay/audio").glob("de-000-espeak*"))
    fields = {"model": "whisper-1", "file": german, "extra_body": {"language": "de"}}
    found = as_typed(
        TranslationVerbose, client.audio.translations.create(**fields, response_format="verbose_json")
    )
    assert found.text == whisper_tiny.transcribe(german, language="de", target_language="en").text
    assert found.language == "english" and found.text != ask(client, german, language="de").text


def test_the_model_is_listed_without_its_path(client, start, tiny):
    assert [as_typed(Model, model).id for model in client.models.list()] == ["openai/whisper-tiny"]
    assert client.models.retrieve("openai/whisper-tiny").id == "openai/whisper-tiny"
    assert start().models.list().data[0].id == tiny.name


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"language": "xx"}, "language", "model lacks"),
        ({"response_format": "diarized_json"}, "response_format", "Choose from: json"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
        ({"stream": True, "response_format": "srt"}, "stream", "only text"),
        ({"temperature": "nan"}, "temperature", "from 0 to 1"),
        ({"keywords": ["x" * 200]}, "hotwords", "100 characters"),
        ({"extra_body": {"channel": "both"}}, "channel", "each or mix"),
        ({"extra_body": {"channel": 1}}, "file", "The file has 1 channel"),
    ],
)
def test_a_wrong_field_is_named(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        ask(client, wav(1), **fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_only_the_end_of_a_long_prompt_is_read(client, whisper_tiny, monkeypatch):
    read = []
    monkeypatch.setattr(BatchDecoder, "_decode", lambda _, batch: read.extend(batch) or [[]])
    ask(client, CLIP, prompt=" ".join(f"Word {number}." for number in range(9_000)))
    prompt = read[0][0].decoder.options.prompt
    assert 200 < len(whisper_tiny.tokenizer.encode(prompt)) < 224 and prompt.endswith("8999.")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_canary_needs_its_language_and_translates_into_any(start, canary, canary_run):
    client, path = start(canary), canary_run[1].with_name("0.wav")
    with pytest.raises(openai.BadRequestError, match="Send language, as one of: de en"):
        ask(client, path)
    assert ask(client, path, language="en").text == "Yes, we can."
    extra = {"language": "en", "target_language": "de"}
    assert client.audio.translations.create(model="", file=path, extra_body=extra).text == "Ja, wir können."
