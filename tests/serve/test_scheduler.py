"""Which windows share a batch, and what becomes of a request that fails or is left."""

import openai
import pytest

from nemo_like.serve.scheduler import Scheduler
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


def test_a_long_upload_does_not_hold_up_short_ones_and_is_not_starved(start, network, jobs):
    long, *short = held(start(vad=False, batch_size=8), network, jobs, [400, *[1] * 9])
    wait_until(lambda: len(jobs[0].waiting) == 8)
    network.is_open.set()
    assert [answer(connection)[0] for connection in [*short, long]] == [200] * 10
    assert [(batch.count(1), len(batch)) for batch in network.batches[1:3]] == [(7, 8), (2, 3)]
    assert max(map(len, [network.batches[0], *network.batches[3:]])) == 4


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
    network.is_open.set()
    assert ask(client, wav(3)).text == "3" and network.batches[1:] == [[3]]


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
