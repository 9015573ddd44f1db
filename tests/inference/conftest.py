import pytest

import nemo_like
from nemo_like.inference import decode
from tests.audio.helpers import load
from tests.helpers import make_whisper, read_jsonl


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    make_whisper(folder, max_target_positions=128)
    model = nemo_like.load(folder, device="cpu")
    model.window = "fit"
    return model


@pytest.fixture
def script(roomy, monkeypatch):
    """`say(seconds, beam)` is the text that the model then writes. Returns each search's window and beam."""

    arguments = decode.WindowDecoder._search_arguments

    def install(say, by_window=False):
        searched = []

        def forced(text):
            ids = [*roomy.tokenizer.encode(text), roomy.tokenizer.eos_id]

            def apply(logits, tokens):
                logits[ids[min(len(tokens), len(ids) - 1)]] += 1000

            return apply

        def scripted(self, hyps, beam):
            searched.extend((round(hyp.window.seconds), beam) for hyp in hyps)
            texts = [say(d.window) if by_window else say(d.window.seconds, beam) for d in hyps]
            return arguments(self, hyps, beam) | {"biases": list(map(forced, texts))}

        monkeypatch.setattr(decode.WindowDecoder, "_search_arguments", scripted)
        return searched

    return install


@pytest.fixture
def cases(test_data):
    return test_data / "cases/media"


@pytest.fixture
def speech(test_data):
    def clips(manifest, chosen):
        path = test_data / "speech" / manifest
        return [(load(path.parent / row["audio_filepath"]), row["text"]) for row in read_jsonl(path)[chosen]]

    return clips


@pytest.fixture(scope="session")
def chapter_transcript(test_data, whisper_tiny):
    """Of 276 s of speech, with word times, which do not change the text."""
    return whisper_tiny.transcribe(test_data / "speech/long/chapter.flac", timestamps="word")
