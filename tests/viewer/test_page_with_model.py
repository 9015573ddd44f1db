"""The page in Chromium, with a model, codec tokens and video."""

import html
import itertools
import json
import re
import threading

import av
import numpy as np
import pytest
from playwright.sync_api import expect

import nemo_like
from nemo_like.data.dataset import tokenize
from nemo_like.data.sources import read_rows
from nemo_like.inference.stream import TextStream
from nemo_like.markup import join
from nemo_like.viewer import browse, row
from nemo_like.viewer.predictions import RowScorer
from tests.codec_models import make_codec, own_decoding, random_codes
from tests.helpers import RATE, make_rows, sound, write_rows, write_wav
from tests.viewer.driver import TIMEOUT_MS

CODES = random_codes(12)
COLOURS = [(250, 0, 0), (0, 250, 0), (0, 0, 250), (250, 250, 0)]


def spelt(text):
    """A random model writes control codes, which the page spells out."""
    return html.unescape(join(text))


def write_video(path):
    """Each second has a colour of its own."""
    with av.open(str(path), "w") as container:
        video, audio = (
            container.add_stream("mpeg4", rate=5),
            container.add_stream("pcm_f32le", RATE, layout="mono"),
        )
        video.width, video.height = 64, 48
        for index in range(5 * len(COLOURS)):
            picture = np.full((48, 64, 3), COLOURS[index // 5], np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture)))
        frame = av.AudioFrame.from_ndarray(sound(len(COLOURS))[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*audio.encode(frame), *audio.encode(), *video.encode()])


@pytest.fixture(scope="module")
def served(browser, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    codec, model = make_codec("mimi", folder / "codec"), nemo_like.load(tiny, device="cpu")
    write_video(folder / "film.mkv")
    matrices = [CODES.tolist(), CODES.T.tolist(), [[1, 2], [3]], [], [[1, 99]]]
    rows = [
        *make_rows(folder, 1, ["नमस्ते ok"]),
        {"audio_filepath": "film.mkv", "offset": 1, "duration": 2, "text": "a film", "lang": "en"},
        *({"audio_tokens": matrix, "text": "codes", "lang": "en"} for matrix in matrices),
    ]
    data = {"path": write_rows(folder / "data.jsonl", rows), "codec": folder / "codec"}
    with nemo_like.view(data, model=model, augment={"speed_change": 0.3}, port=0, block=False) as viewer:
        yield viewer, folder, model, codec


@pytest.fixture(scope="module")
def viewer(served):
    return served[0]


def test_a_row_shows_its_prediction_its_tokens_and_its_augmented_sound(served, tab):
    _, folder, model, _ = served
    tab.select(0, 1)
    expect(tab.panel.locator(".written")).to_have_text(
        spelt(model.transcribe(folder / "0.wav", language="en").text)
    )
    expect(tab.rows().first.locator(".diff del")).to_contain_text("नमस्ते")
    tokens = tokenize(read_rows(folder / "data.jsonl", with_text=True)[0].cut, model.tokenizer, model.prompt)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    expect(tab.panel.locator(".tokens.prompt bdi")).to_have_text(prompt)
    expect(tab.panel.locator(".tokens.target bdi")).to_have_text([*"␣नमस्ते␣ok", "<|endoftext|>"])
    ids = " ".join(tab.panel.locator(".token small").all_text_contents()).split()
    assert list(map(int, ids)) == tokens.prompted_transcript

    lengths, player = set(), tab.panel.locator("audio.augmented")
    while len(lengths) < 2:  # Two draws can happen to have the same speed.
        lengths.add(len(tab.sound("augmented")[0]))
        link = player.get_attribute("src")
        tab.press("Augment again")
        expect(player).not_to_have_attribute("src", link)
    assert all(0.75 < length / (0.4 * RATE) < 1.45 for length in lengths)

    tab.editor.fill("no")
    tab.press("Save text")
    expect(tab.panel.locator(".tokens.target bdi")).to_have_text([*"␣no", "<|endoftext|>"])


@pytest.mark.parametrize("part", ["rows", "about"])
def test_a_prediction_that_another_job_makes_while_a_part_is_drawn_reaches_it(
    served, visit, monkeypatch, part
):
    _, folder, model, _ = served
    module, name = (browse, "row_table") if part == "rows" else (row, "_predictions_view")
    draw, prepare = getattr(module, name), RowScorer.prepare

    def overtaken(scorer, dataset, *rest):
        drawn = draw(scorer, dataset, *rest)
        prepare(scorer, dataset, [dataset.entry(1, dataset.record_at(1))])
        return drawn

    monkeypatch.setattr(module, name, overtaken)
    monkeypatch.setattr(RowScorer, "prepare", lambda *_: None)
    manifest = write_rows(folder / f"{part}.jsonl", [{"audio_filepath": "0.wav", "text": "ok", "lang": "en"}])
    with nemo_like.view(manifest, model=model, port=0, block=False) as viewer:
        tab = visit(viewer)
        tab.select(0, 1)
        tab.wait_until_idle()
        expect(tab.page.locator(f"#{part} .prediction")).to_contain_text("in 1 word")


def test_codec_rows_are_decoded_and_bad_ones_say_why(served, tab):
    for place, message in ((4, "ragged"), (5, "is empty"), (6, "holds the code 99")):
        expect(tab.rows().nth(place)).to_contain_text(message)
    tab.select(4, 5)
    expect(tab.panel.locator(".problem").first).to_contain_text("ragged")
    for place, matrix, axis in ((2, CODES, "second"), (3, CODES.T, "first")):
        start = f"{len(matrix)} × {len(matrix[0])} codes: {matrix[0, 0]} {matrix[0, 1]}"
        expect(tab.rows().nth(place)).to_contain_text(start)
        tab.select(place, place + 1)
        samples, rate = tab.sound()
        assert rate == 24_000
        np.testing.assert_allclose(samples, own_decoding("mimi", served[3], CODES), atol=1e-6)
        expect(tab.panel.locator(".layout")).to_contain_text(
            f"time is the {axis} axis, because the codec takes"
        )


def test_a_slow_reply_about_one_row_never_covers_the_next(tab, monkeypatch):
    is_held, is_released, draw_frames = threading.Event(), threading.Event(), row.draw_frames

    def slow_at_first(*arguments):
        if not is_held.is_set():
            is_held.set()
            is_released.wait(TIMEOUT_MS / 1000)
        return draw_frames(*arguments)

    monkeypatch.setattr(row, "draw_frames", slow_at_first)
    tab.select(1, 2)
    assert is_held.wait(TIMEOUT_MS / 1000)
    tab.select(2, 3)
    expect(tab.panel.locator("audio.augmented")).to_be_visible()
    is_released.set()
    tab.wait_until_idle()
    expect(tab.panel.locator("h2 > span")).to_have_text("Row 3")
    expect(tab.editor).to_have_value("codes")
    expect(tab.panel.locator(".frames")).to_have_count(0)


def test_a_video_row_shows_the_frames_of_its_own_seconds(tab):
    tab.select(1, 2)
    frames = tab.panel.locator(".frames img")
    expect(frames).to_have_count(2)
    colour_of = """async (image) => {
        await image.decode();
        const canvas = new OffscreenCanvas(1, 1).getContext('2d');
        canvas.drawImage(image, 0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3);
    }"""
    np.testing.assert_allclose([frame.evaluate(colour_of) for frame in frames.all()], COLOURS[1:3], atol=25)


def test_uploaded_and_recorded_audio_is_transcribed(served, tab, tmp_path, monkeypatch):
    _, folder, model, _ = served
    is_released, next_piece, pieces = (
        threading.Event(),
        TextStream.__next__,
        list(model.stream(folder / "0.wav")),
    )
    calls = itertools.count()

    def held_after_the_first(stream):
        if next(calls):
            is_released.wait(TIMEOUT_MS / 1000)
        return next_piece(stream)

    monkeypatch.setattr(TextStream, "__next__", held_after_the_first)
    tab.open_tab("Try")
    view, upload = tab.page.locator("#tried"), tab.page.locator("#own-audio input[type=file]")
    upload.set_input_files(folder / "0.wav")
    expect(view).to_contain_text("Writing…")
    expect(view.locator(".written")).to_have_text(spelt(pieces[0]))
    is_released.set()
    expect(view).to_contain_text("Done.")
    expect(view.locator(".written")).to_have_text(spelt("".join(pieces)))

    tab.page.locator("#own-audio").get_by_label("Clear").click()
    expect(view).to_be_empty()
    (tmp_path / "noise.wav").write_text(json.dumps("not audio"))
    upload.set_input_files(tmp_path / "noise.wav")
    expect(view.locator(".problem")).to_contain_text("The file is damaged or is not audio")

    tab.press("Record")
    expect(view).to_be_empty()
    expect(tab.page.locator("#own-voice .timestamps")).to_contain_text("0:01")
    tab.press("Stop")
    expect(view).to_contain_text("Done.")


def write_encoded(path, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound(1, rate=48_000)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def test_try_takes_webm_and_mp4_in_the_language_given_and_says_that_a_file_is_cut_off(
    served, visit, tmp_path
):
    _, folder, model, _ = served
    cut_off = write_wav(tmp_path / "cut.wav", sound(3))
    cut_off.write_bytes(cut_off.read_bytes()[: cut_off.stat().st_size // 3])
    manifest = write_rows(folder / "one.jsonl", [{"audio_filepath": "0.wav", "text": "ok"}])
    with nemo_like.view(manifest, model=model, language="German", port=0, block=False) as viewer:
        tab = visit(viewer)
        tab.open_tab("Try")
        view = tab.page.locator("#tried")
        for path in (
            write_encoded(tmp_path / "a.webm", "libopus"),
            write_encoded(tmp_path / "a #1.mp4", "aac"),
            cut_off,
        ):
            tab.page.locator("#own-audio input[type=file]").set_input_files(path)
            expect(view).to_contain_text("Done. Language: de.")
            expect(view.locator(".written")).to_have_text(spelt("".join(model.stream(path, language="de"))))
            expect(view.locator("audio")).to_have_js_property("readyState", 4)
            warnings = [re.compile(r"the file is cut off at 1\.0 s")] * (path == cut_off)
            expect(view.locator(".problem")).to_have_text(warnings)
            tab.page.locator("#own-audio").get_by_label("Clear").click()
            expect(view).to_be_empty()


def test_mistakes_says_that_it_is_reading_before_its_first_batch(tab, monkeypatch):
    is_released, prepare = threading.Event(), RowScorer.prepare
    monkeypatch.setattr(
        RowScorer, "prepare", lambda *given: is_released.wait(TIMEOUT_MS / 1000) and prepare(*given)
    )
    tab.open_tab("Mistakes")
    expect(tab.page.locator("#mistakes")).to_contain_text("Transcribing the first rows")
    is_released.set()
    expect(tab.page.locator("#mistakes")).to_contain_text("WER")
