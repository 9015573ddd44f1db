import re
import sys

import pytest
import torch

import nemo_like
from nemo_like import InputError
from nemo_like.export import verify
from nemo_like.export.run import runtime_of
from tests.export.stock_layouts import LAYOUTS, random_stock_whisper
from tests.export.test_ctranslate2 import our_greedy_text
from tests.export.test_verify import report_of, run_printed_call
from tests.helpers import make_rows, make_whisper, sound, write_rows

TARGETS = ("whisper.cpp", "openai")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return random_stock_whisper(tmp_path_factory.mktemp("stock") / "a.pt")


def their_text(model, out, to, language, audio):
    path = nemo_like.export(model, out, to=to, check=False, quiet=True)
    runtime = runtime_of(model, to)
    # Loaded as for a short window, since the extra keys of flash attention sway a random model.
    runtime.window = "fit"
    runtime.load(str(path), "cpu")
    runtime.window = model.window
    return runtime.run(runtime.greedy_call(model.prompt.resolve({"source_lang": language})), audio)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_runtimes_give_our_greedy_text(tmp_path, layout):
    sizes, added, language, code = LAYOUTS[layout]
    model, audio = random_stock_whisper(tmp_path / "a.pt", added, **sizes), sound(2)
    ours = our_greedy_text(model, audio, language, 12)
    assert len(ours) == 12 and len(set(ours)) > 2
    for to in TARGETS:
        assert their_text(model, tmp_path / to, to, language, audio)[:12] == ours
    if model.prompt.multilingual:
        assert our_greedy_text(model, audio, "su", 12) != ours
    if added:
        assert f"language={code!r}" in (tmp_path / "whisper.cpp/README.md").read_text()
        again = nemo_like.load(tmp_path / "openai", device="cpu")
        assert our_greedy_text(again, audio, language, 12) == ours and "su" not in again.prompt.languages


@pytest.mark.parametrize("to", TARGETS)
def test_a_short_window_is_kept_and_one_clip_does_not_reach_the_next(stock, tmp_path, monkeypatch, to):
    monkeypatch.setattr(stock, "window", "fit")
    data = write_rows(tmp_path / "a.jsonl", make_rows(tmp_path, 1, seconds=4))
    report = report_of(stock, tmp_path / "out", to=to, check=data)
    assert report["clips"]["same"] == 1 and report["clips"]["speedup"] > 0
    assert "short window's speed" in (tmp_path / "out/README.md").read_text()

    runtime, slots = runtime_of(stock, to), stock.prompt.resolve({"source_lang": "en"})
    runtime.load(report["path"], "cpu")
    first = runtime.run(runtime.greedy_call(slots), sound(1))
    assert runtime.run(runtime.full_window_call(slots), sound(1)) != first
    assert runtime.run(runtime.greedy_call(slots), sound(1)) == first
    assert runtime.run(runtime.default_call(slots), sound(1)) != first


@pytest.mark.parametrize("to", TARGETS)
def test_the_printed_call_tries_a_loop_again(tmp_path, to):
    model = random_stock_whisper(tmp_path / "a.pt", n_text_ctx=64)
    model.window = "fit"
    with torch.no_grad():  # Every step then has the same logits.
        model.network.decoder.norm.weight.zero_()
    report = report_of(model, tmp_path / "out", to=to, check=False, quiet=True)
    runtime, slots = runtime_of(model, to), model.prompt.resolve({"source_lang": "en"})
    runtime.load(report["path"], "cpu")
    assert len(set(runtime.run(runtime.greedy_call(slots), sound(1)))) == 1
    assert len(set(runtime.run(report["example"], sound(1)))) > 5


def test_q8_0_runs_and_its_cost_is_scored(stock, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", make_rows(tmp_path, 1))
    report = report_of(stock, tmp_path / "a.bin", to="whisper.cpp", quantize="q8_0", check=data)
    cost = report["quantizing"]
    assert cost["bytes_before"] > cost["bytes_after"] == (tmp_path / "a.bin").stat().st_size
    assert cost["count"] == 1 and cost["wer_before"] >= 100


def test_whisper_tiny_in_q5_0_runs_by_the_printed_call(cli, tmp_path):
    arguments = ["--to", "whisper.cpp", "--quantize", "q5_0"]
    code, printed, messages = cli("export", "openai/whisper-tiny", tmp_path, *arguments)
    assert code == 0 and "warning" not in messages
    assert re.search(
        r"fp16 to q5_0 took it from 77\.7 MB to 29\.9 MB, and changed the text of \d of 1", printed
    )
    assert "before lunch" in run_printed_call(printed, verify.BUNDLED_CLIP)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "ggml-model.bin"]


def test_symbols_are_suppressed_in_whisper_cpp_only_while_the_model_suppresses_them(stock, monkeypatch):
    slots = stock.prompt.resolve({"source_lang": "en"})
    assert "suppress_nst=True" in runtime_of(stock, "whisper.cpp").greedy_call(slots)
    monkeypatch.setattr(stock, "suppressed_tokens", stock.suppressed_tokens)
    stock.allow_tokens_of([stock.tokenizer.encode("140/80")])
    assert "suppress_nst=False" in runtime_of(stock, "whisper.cpp").greedy_call(slots)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"max_source_positions": 500}, "this one takes 10 s"),
        ({}, "4 times as wide"),
        ({"encoder_ffn_dim": 128, "decoder_ffn_dim": 128}, "vocabulary's size, which is 272"),
    ],
)
def test_a_whisper_of_another_shape_is_refused_with_the_reason(tmp_path, to, sizes, reason):
    make_whisper(tmp_path / "in", **sizes)
    with pytest.raises(InputError, match=reason):
        nemo_like.export(tmp_path / "in", tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()


def test_a_changed_tokenizer_is_refused_where_the_runtime_would_misread_it(stock, monkeypatch):
    monkeypatch.setattr(stock.tokenizer, "bytes_of", lambda token: b"x")
    with pytest.raises(InputError, match="its own tokenizer"):
        runtime_of(stock, "openai")
    monkeypatch.setitem(stock.tokenizer.special_ids, "<|de|>", 50_262)
    with pytest.raises(InputError, match=r"token 50261 for <\|de\|>"):
        runtime_of(stock, "whisper.cpp")


def test_sizes_that_only_whisper_cpp_lacks_are_refused(tmp_path):
    model = random_stock_whisper(tmp_path / "a.pt", n_audio_state=8, n_text_state=8)
    with pytest.raises(InputError, match="multiple of 32"):
        runtime_of(model, "whisper.cpp", "q8_0")
    model.network.encoder.settings["num_heads"] = 1
    with pytest.raises(InputError, match="as many attention heads"):
        runtime_of(model, "whisper.cpp")


@pytest.mark.parametrize(
    ("to", "quantize", "message"),
    [("openai", "q8_0", "or use --to whisper.cpp"), ("whisper.cpp", "int8", "Choose from: q8_0, q5_0")],
)
def test_a_quantisation_that_the_runtime_lacks_is_refused_before_loading(
    cli, tmp_path, to, quantize, message
):
    code, _, messages = cli("export", "no/such/model", tmp_path, "--to", to, "--quantize", quantize)
    assert code == 2 and message in messages


def test_writing_needs_neither_runtime(stock, tmp_path, monkeypatch):
    for to, module in zip(TARGETS, ("pywhispercpp", "whisper"), strict=True):
        monkeypatch.setitem(sys.modules, module, None)
        assert "nemo_like[export]" in report_of(stock, tmp_path / to, to=to)["skipped"]
