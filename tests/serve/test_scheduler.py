"""Which windows share a batch, and what becomes of a request that fails or is left."""

import gc
import weakref

import numpy as np
import openai
import pytest

from nemo_like.inference import decode
from nemo_like.serve import scheduler
from nemo_like.serve.scheduler import Scheduler
from tests.audio.helpers import spoken
from tests.helpers import DEMO, RATE, write_wav
from tests.serve.clients import answer, ask, form, send, wait_until, wav


@pytest.fixture
def jobs(monkeypatch):
    """Every request that has come to the scheduler."""
    seen, transcribe = [], Scheduler.transcribe
    monkeypatch.setattr(
        Scheduler, "transcribe", lambda self, job, *a: seen.append(job) or transcribe(self, job, *a)
    )
    return seen


def held(client, network, jobs, lengths):
    """Sends the first, and the others while its first batch is held up."""
    network.is_open.clear()
    connections = []
    for seconds in lengths:
        connections.append(send(client.base_url, form(wav(seconds))))
        wait_until(lambda: network.has_begun.is_set() and len(jobs) == len(connections) and jobs[-1].waiting)
    return connections


def test_requests_that_come_together_share_a_batch_and_each_gets_its_own_text(start, network, jobs):
    connections = held(start(), network, jobs, range(1, 7))
    network.is_open.set()
    assert [answer(connection)[1]["text"] for connection in connections] == list("123456")
    assert network.batches == [[1], [2, 3, 4, 5, 6]]


def test_clients_that_ask_again_at_once_join_those_that_wait(start, network, jobs, monkeypatch):
    monkeypatch.setattr(scheduler, "_PATIENCE", 1e6)
    monkeypatch.setattr(scheduler, "_MAX_GATHERING_SECONDS", 60)
    client = start()
    first, second = held(client, network, jobs, [1, 2])
    network.is_open.set()
    assert answer(first)[0] == 200 and ask(client, wav(3)).text == "3" and answer(second)[0] == 200
    assert network.batches == [[1], [2, 3]]


def test_a_long_upload_does_not_hold_up_short_ones(start, network, jobs):
    client, network.least_held = start(vad=False), 10
    [long] = held(client, network, jobs, [200])
    assert [ask(client, wav(seconds)).text for seconds in (1, 2)] == ["1", "2"]
    wait_until(lambda: len(jobs[0].waiting) > 5)
    network.is_open.set()
    assert answer(long)[0] == 200 and max(map(len, network.batches)) == 4


def test_an_interruption_changes_neither_text(start, whisper_tiny, jobs, monkeypatch, tmp_path):
    client, short = start(whisper_tiny), DEMO / "audio/test-02-cori.opus"
    long = write_wav(tmp_path / "a.wav", np.pad(spoken("test-00-john"), (0, 30 * RATE)))
    expected, outruns_audio, sent = whisper_tiny.transcribe([long, short]), decode.outruns_audio, []

    def send_amid_the_search(model, tokens, seconds):
        if len(tokens) == 3 and not sent:
            sent.append(send(client.base_url, form(short.read_bytes())))
            wait_until(lambda: jobs[1:] and jobs[1].waiting)
        if len(tokens) == 5 and len(sent) == 1 and not jobs[1].waiting:
            sent.append(answer(sent[0])[1]["text"])
        return outruns_audio(model, tokens, seconds)

    monkeypatch.setattr(decode, "outruns_audio", send_amid_the_search)
    assert [ask(client, long).text, sent[1]] == [transcript.text for transcript in expected]


def test_nothing_of_a_request_waits_for_the_cycle_collector(start, network, jobs):
    client = start()
    gc.disable()
    try:
        ask(client, wav(1))
        list(ask(client, wav(1), stream=True))
        with pytest.raises(openai.BadRequestError):
            ask(client, wav(4)[:64_044])
        left = [weakref.ref(jobs.pop()) for _ in range(2)]
        wait_until(lambda: not any(job() for job in left))
    finally:
        gc.enable()


def test_long_uploads_take_turns(start, network, jobs):
    connections = held(start(vad=False, batch_size=1), network, jobs, [146, 101])
    wait_until(lambda: [len(job.waiting) for job in jobs] == [2, 2])
    network.is_open.set()
    assert [answer(connection)[0] for connection in connections] == [200, 200]
    assert network.batches[:4] == [[30], [26], [30], [26]]


def test_a_client_that_leaves_stops_its_work_and_frees_its_place(start, network, jobs, capsys):
    client = start(vad=False, max_queue=2)
    for connection in held(client, network, jobs, [400, 2]):
        connection.close()
    lines = []
    wait_until(lambda: lines.append(capsys.readouterr().err) or "".join(lines).count(" left ") == 2)
    network.least_held = 10
    assert ask(client, wav(3)).text == "3"
    network.is_open.set()
    assert ask(client, wav(4)).text == "4" and [batch for batch in network.batches[1:] if batch != [2]] == [
        [3],
        [4],
    ]


def test_a_window_that_breaks_the_model_costs_no_other_request_and_is_not_quoted(
    start, network, jobs, caplog
):
    connections = held(start(), network, jobs, [1, 2, 13, 3])
    network.is_open.set()
    answers = [answer(connection) for connection in connections]
    assert [content.get("text") for _, content in answers] == ["1", "2", None, "3"]
    assert (answers[2][0], answers[2][1]["error"]["type"]) == (500, "server_error")
    assert caplog.text.count("failed with ValueError") == 1 and "of a patient" not in caplog.text


def test_a_stream_gives_text_before_the_end_and_tells_of_damage_after_it(start, network):
    client, content = start(vad=False), wav(300)
    *deltas, done = ask(client, content, stream=True)
    assert (
        len(deltas) > 1 and "".join(event.delta for event in deltas) == done.text == ask(client, content).text
    )
    stream = ask(client, content[:-100_000], stream=True)
    assert next(stream).delta
    with pytest.raises(openai.APIError, match="cut off at 296"):
        list(stream)
