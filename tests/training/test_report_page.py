"""report.html: that every kind of run has one, and how it is in a browser."""

import html
import json
import math
import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.text.comparison import compare
from nemo_like.text.metrics import Utterance
from nemo_like.training.chart import Curve, chart, ticks
from nemo_like.training.report_page import page, write_page
from nemo_like.training.run_folder import RunFolder
from tests.helpers import ROOT, SMALL_CANARY, make_rows, read_metrics
from tests.training.runs import crash
from tests.viewer.browser import MISSING, chromium

MARKUP = "<img src=x onerror=alert(1)></style><script>alert(2)</script> [-a-]{+b+} &amp;"


def text_of(folder):
    body = (folder / "report.html").read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def num_points(folder):
    """Of the training loss, the validation loss, and the two rates."""
    lines = re.findall(r'points="([^"]*)"', (folder / "report.html").read_text())
    return [len(line.split()) for line in lines[:4]]


def test_a_resumed_run_from_scratch_with_no_test_set_has_its_whole_curves(train, at_step, tmp_path, capsys):
    settings = ["trainer.val_check_interval=3", "trainer.max_steps=6"]
    at_step(5, crash)
    with pytest.raises(ZeroDivisionError):
        train(*settings, model=SMALL_CANARY)
    report, out = train(*settings, model=SMALL_CANARY), tmp_path / "run"
    assert num_points(out) == [6, 3, 3, 3] and sum(bool(row["train_loss"]) for row in read_metrics(out)) == 6
    assert "From scratch · 6 steps" in text_of(
        out
    ) and f"{report['validation']['before']['wer']:.2f}%" in text_of(out)
    # A twentieth of twenty rows is one row.
    assert report["verdict"] in ("unclear", "same") and "too little data to tell" in text_of(out).lower()
    assert str(out / "report.html") in capsys.readouterr().out
    at_step(7, crash)
    with pytest.raises(ZeroDivisionError):
        train(*settings, "trainer.max_steps=9", model=SMALL_CANARY)
    assert not (out / "report.html").exists()


def test_a_page_of_the_users_own_is_never_replaced(train, tmp_path, caplog):
    train("trainer.max_steps=1")
    (own := tmp_path / "run/report.html").write_text("mine")
    train("trainer.max_steps=2")
    train("trainer.max_steps=1", "seed=5", overwrite=True)
    assert own.read_text() == "mine" and "report.html is not a run's" in caplog.text
    own.unlink()
    train("trainer.max_steps=1", "seed=5")
    assert "1 step" in text_of(own.parent)


def test_figures_against_a_teacher_are_never_called_errors(train, taught, tmp_path):
    make_rows(tmp_path / "bare", 20)
    train(f"teacher.pretrained={taught}", f"data.train={tmp_path / 'bare'}", "data.language=en")
    own, _, kept = text_of(tmp_path / "run").partition("What was kept")
    # General speech has true text.
    shown = own.replace("WER on synthetic general speech", "") + kept[kept.find("Curves") :]
    assert "Validation agreement by step" in shown and "Teacher Written" in shown
    assert not re.search("WER|CER|[Mm]ended|[Bb]roken", shown) and num_points(tmp_path / "run")[2] > 1


def test_a_student_shows_where_it_left_the_starting_model(train, taught, general, tmp_path):
    model = [f"model.pretrained={taught}", "recipe=short_window"]
    report = train(f"data.train={general}", "data.language=en", "optim.lr=0.05", model=model)
    shown = text_of(tmp_path / "run")
    assert (
        report["verdict"] == "taught"
        and report["changes"]["after"] == report["validation"]["after"]["wer"] > 0
    )
    assert "Validation drift by step" in shown and "Starting model Written" in shown and "Worse:" not in shown


@pytest.fixture
def released(tmp_path):
    """The report of a run of the first release, which has none of the later entries."""
    for name in ("report.json", "metrics.csv"):
        shutil.copy(ROOT / "tests/stored/3/run" / name, tmp_path)
    return json.loads((tmp_path / "report.json").read_text())


def test_a_released_runs_report_can_be_drawn(released, tmp_path):
    write_page(released, RunFolder(tmp_path))
    assert f"{released['validation']['after']['wer']:.2f}%" in text_of(tmp_path)
    assert num_points(tmp_path)[0] == released["steps"]


def test_the_page_in_a_browser(released, tmp_path):
    long = " ".join(f"w{n}" for n in range(3_000))
    rows = [
        (MARKUP, "no", MARKUP),
        ("سلام دنیا", "سلام دنیا", "سلام \u202e" + "x" * 5_000),
        (long, long, long.replace("w2900 ", "late ")),
    ]
    both = ([Utterance(MARKUP + row[0][0], row[0], row[side], '"><b>') for row in rows] for side in (1, 2))
    changes = compare(*both, "none") | {"data": "test", "measure": "wer"}
    report = released | {"pretrained": MARKUP, "changes": changes, "verdict": changes["verdict"]}
    report["validation"]["after"]["sources"] = {MARKUP: released["validation"]["before"]}
    (path := tmp_path / "report.html").write_text(
        page(report, [(1, 2.0), (2, math.nan)], tmp_path / "<i>run")
    )

    with chromium() as browser:
        if browser is None:
            (pytest.fail if os.environ.get("NEMO_LIKE_REQUIRE_BROWSER") else pytest.skip)(MISSING)
        tab, events = browser.new_page(viewport={"width": 360, "height": 700}), []
        tab.on("request", lambda request: events.append(request.url))
        tab.on("console", lambda message: events.append(message.text))
        tab.goto(path.as_uri())
        assert events == [path.as_uri()] and tab.title() == "<i>run: training report"
        assert tab.locator("img, script, link, iframe, [src], [href]").count() == 0
        assert tab.locator(".mended dd").all_inner_texts()[::2] == [MARKUP, MARKUP]
        assert tab.locator(".mended .after :is(del, ins)").count() == 0
        assert "late" in tab.locator(".broken ins").all_inner_texts() and "\u202e" not in tab.content()
        assert tab.get_by_text("سلام دنیا").first.evaluate("one => one.matches(':dir(rtl)')")
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        papers = []
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            colour = tab.evaluate("getComputedStyle(document.body).backgroundColor")
            papers.append(max(map(int, re.findall(r"\d+", colour))))
        assert papers[0] > 200 and papers[1] < 50


@given(st.just(0) | st.floats(1e-9, 1e12))
def test_an_axis_has_a_few_ticks_that_reach_the_highest_figure(highest):
    levels = ticks(highest)
    assert levels[0] == 0 and 3 <= len(levels) <= 5 and levels[-1] >= highest * (1 - 1e-6)
    assert levels[-2] < highest or not highest


def test_a_curve_is_drawn_to_scale_and_a_long_one_stays_small():
    drawn = chart("", [Curve("WER", "first", [(0, 900), (50, None), (100, 50), (200, 0)])], ceiling=100)
    assert 'points="0.0,0 50.0,50.0 100.0,100.0"' in drawn and "The highest is 900" in drawn
    assert len(chart("", [Curve("loss", "first", [(step, 1 / step) for step in range(1, 50_000)])])) < 5_000
    assert "Nothing was measured" in chart("", [Curve("loss", "first", [(0, None), (1, math.inf)])])
