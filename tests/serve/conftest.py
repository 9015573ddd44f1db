import threading
import time
from contextlib import ExitStack

import openai
import pytest

import nemo_like
from nemo_like.inference.results import WindowResult
from nemo_like.inference.transcribe import BatchDecoder

_QUOTED = "the words of a patient"


@pytest.fixture
def start(tiny):
    """Starts a server on loopback, and returns OpenAI's client for it."""
    with ExitStack() as stack:

        def start(model=tiny, **settings):
            server = stack.enter_context(nemo_like.serve(model, port=0, block=False, **settings))
            return stack.enter_context(openai.OpenAI(base_url=server.url, api_key="any", max_retries=0))

        yield start


class Network:
    """Stands in for a batch's decoding. A window's text is its length, and each batch waits for `is_open`."""

    def __init__(self):
        self.batches, self.is_open, self.has_begun = [], threading.Event(), threading.Event()
        self.is_open.set()
        # In seconds. A batch of shorter windows does not wait.
        self.least_held = 0

    def decode(self, batch):
        self.batches.append(lengths := [round(window.seconds) for _, window in batch])
        self.has_begun.set()
        deadline = time.monotonic() + 60
        while max(lengths) >= self.least_held and not self.is_open.wait(0.01):
            batch[0][0].decoder.on_token()
            assert time.monotonic() < deadline
        if 13 in lengths:
            raise ValueError(_QUOTED)
        return [[WindowResult(window.span, "en", f"{window.seconds:.0f}")] for _, window in batch]


@pytest.fixture
def network(start, monkeypatch):
    stand_in = Network()
    monkeypatch.setattr(BatchDecoder, "_decode", stand_in.decode)
    yield stand_in
    stand_in.is_open.set()
