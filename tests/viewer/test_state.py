"""A screen ends with what the newest jobs drew, in whatever order their steps finish."""

import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.errors import InputError
from nemo_like.viewer import state
from nemo_like.viewer.state import Screen


def settled(screen):
    shown, seen, is_busy = {}, 0, True
    while is_busy:
        changes = screen.changes(seen, 90)
        shown, seen, is_busy = shown | changes.parts, changes.version, changes.is_busy
    return shown


def join(screen):
    for thread in list(screen._threads.values()):
        thread.join()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sets(st.sampled_from("abc"), min_size=1).map(sorted), max_size=5), st.data())
def test_each_part_ends_as_the_newest_job_that_claimed_it_drew_it(claims, data):
    screen, expected = Screen(), {}
    gates = [(threading.Event(), threading.Event()) for _ in claims]
    for number, (parts, (may_go, has_gone)) in enumerate(zip(claims, gates, strict=True)):

        def steps(number=number, may_go=may_go, has_gone=has_gone):
            try:
                may_go.wait()
                yield dict.fromkeys("abc", "half done")
                yield dict.fromkeys("abc", str(number))
            finally:
                has_gone.set()

        screen.show(parts, steps)
        expected |= dict.fromkeys(parts, str(number))
    for may_go, has_gone in data.draw(st.permutations(gates)):
        may_go.set()
        has_gone.wait()
    assert settled(screen) == expected


def test_an_error_is_shown_in_the_first_part():
    def steps():
        yield {"a": "one", "b": "two"}
        raise InputError("No <b>.")

    screen = Screen()
    screen.show(["a", "b"], steps)
    assert settled(screen) == {"a": '<p class="problem">No &lt;b&gt;.</p>', "b": "two"}


def test_a_job_stops_while_no_page_watches_and_starts_again_when_one_does(monkeypatch):
    drawn = []

    def steps():
        for number in range(3):
            drawn.append(number)
            yield {"a": str(number)}

    screen = Screen()
    with monkeypatch.context() as patch:
        patch.setattr(state, "_UNWATCHED_SECONDS", -1)
        screen.show(["a"], steps)
        join(screen)
    assert drawn == [0]
    assert settled(screen) == {"a": "2"}


def test_what_a_page_has_not_fetched_is_not_sent_once_a_newer_job_has_claimed_it():
    screen, may_go = Screen(), threading.Event()

    def steps():
        may_go.wait()
        yield {"a": "new"}

    screen.put("a", "old")
    screen.show(["a"], steps)
    assert screen.changes(0, 0).parts == {}
    may_go.set()
    assert settled(screen) == {"a": "new"}
