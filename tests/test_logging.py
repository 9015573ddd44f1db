import io
import sys

from nemo_like.logging import Progress, quietly


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_shows_a_name_as_it_is_written(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with Progress("Reading [b]_{0..3}.tar", 2) as progress:
        progress.advance(1, "[/red] \x1b[2J")
    shown = terminal.getvalue()
    assert "Reading [b]_{0..3}.tar" in shown and "1/2  [/red] \\x1b[2J" in shown and "━" in shown


def test_a_log_gets_plain_lines_and_few_of_them(capsys):
    with Progress("Training", 1_000, done=100) as progress:
        for _ in range(899):
            progress.advance()
        progress.advance(detail="loss 0.1", always=True)
    assert capsys.readouterr().err == "Training 1000/1000  loss 0.1  0:00 left\n"


def test_quietly_shows_no_progress(capsys):
    with quietly(), Progress("Training", 1) as progress:
        progress.advance(always=True)
    assert not capsys.readouterr().err
