"""Precisions, compiling and reading ahead each give the plain path's text."""

import copy
import json
import re
import threading
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import nemo_like
from nemo_like import InputError
from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.inference import prepare as preparing
from nemo_like.inference import transcribe
from nemo_like.inference.encode import cross_cache, decoding, encode
from nemo_like.inference.prepare import prepare
from nemo_like.nn.attention import length_mask
from nemo_like.nn.cpu import quantize
from tests.helpers import (
    DEMO,
    RATE,
    make_whisper,
    needs_int8,
    read_jsonl,
    same_weights,
    sound,
    write_rows,
    write_wav,
)


def texts(model, lengths, **options):
    clips = [sound(seconds, seed) for seed, seconds in enumerate(lengths)]
    return [transcript.text for transcript in model.transcribe(clips, RATE, **options)]


@pytest.mark.parametrize(
    ("amx", "bf16", "limit", "compile", "expected"),
    [
        (True, True, 254, False, "bf16"),
        (False, True, 254, False, "int8"),
        (False, False, 128, False, "int8"),
        (False, False, None, False, "fp32"),
        (False, False, 254, True, "fp32"),
    ],
)
def test_auto_follows_the_processor(whisper_tiny, model, monkeypatch, amx, bf16, limit, compile, expected):
    monkeypatch.setattr(preparing, "has_amx", lambda: amx)
    monkeypatch.setattr(preparing, "has_fast_bf16", lambda _: bf16)
    monkeypatch.setattr(preparing, "weight_limit", lambda: limit)
    assert preparing.choose_precision(whisper_tiny, "auto", compile) == expected
    assert preparing.choose_precision(model, "auto", compile) == "fp32"


def test_a_precision_that_cannot_run_says_so(model, tiny, tmp_path, cli, monkeypatch):
    with pytest.raises(InputError, match="needs a CUDA device"):
        texts(model, [1], precision="tf32")
    with pytest.raises(InputError, match="Leave out --compile"):
        texts(model, [1], precision="int8", compile=True)
    monkeypatch.setattr(preparing, "weight_limit", lambda: None)
    command = ["transcribe", tiny, write_wav(tmp_path / "a.wav", sound(1)), "--precision"]
    code, out, err = cli(*command, "int8")
    assert (code, out) == cli(*command, "fp32")[:2] and "int8 needs an x86 processor" in err


def test_fp32_is_the_network_itself(whisper_tiny):
    assert prepare(whisper_tiny, "fp32").network is whisper_tiny.network


@needs_int8
def test_the_quantised_copy_is_kept_only_until_a_weight_changes(model):
    first = prepare(model, "int8").network
    assert prepare(model, "int8").network is first
    model.network.decoder.layers[1].feed_forward.up.weight.detach().numpy()[3, 5] += 0.01
    assert prepare(model, "int8").network is not first


def resident_bytes(path):
    """How much of a mapped file is in this process's memory."""
    sizes = re.findall(
        rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text()
    )
    return 1024 * sum(map(int, sizes))


@needs_int8
@pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs Linux")
def test_int8_leaves_the_weights_in_their_file_and_loses_no_change_to_them(tmp_path):
    make_whisper(tmp_path, d_model=256, encoder_ffn_dim=8192, encoder_layers=1, decoder_layers=1)
    model, path = nemo_like.load(tmp_path, device="cpu"), tmp_path / "model.safetensors"
    model.network.encoder.layers[0].self_attention.query.weight.data[100, 5] += 1.0
    before, read = copy.deepcopy(model), resident_bytes(path)
    prepare(model, "int8")
    assert resident_bytes(path) < read / 2
    assert same_weights(model, before)


@needs_int8
def test_int8_decodes_in_a_torch_without_its_tables(model, monkeypatch):
    expected = scored(model, "int8", [sound(1)], [5, 6], "fit")
    monkeypatch.setattr("nemo_like.inference.encode.has_int8_tables", lambda: False)
    assert 0 < (scored(model, "int8", [sound(1)], [5, 6], "fit") - expected).abs().max() < 0.05


def test_hooks_on_linear_layers_run_in_fp32(whisper_tiny):
    layer, called = whisper_tiny.network.decoder.layers[0].feed_forward.up, []
    with layer.register_forward_hook(lambda module, *_: called.append(module)):
        scored(whisper_tiny, "fp32", [sound(1)], [5, 6], "fit")
    assert called == [layer]


@needs_int8
def test_a_model_in_training_is_decoded_without_dropout_and_goes_on_training(model):
    expected = texts(model, [1], precision="int8")
    for module in model.network.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.5
    model.network.decoder.norm.bias.data[0] += 1e-6  # So that the copy is made anew.
    with torch.inference_mode():
        assert texts(model, [1], precision="int8") == expected
    assert "".join(model.stream(sound(1), RATE, precision="int8")).strip()
    assert all(module.training for module in model.network.modules())


def scored(model, precision, clips, tokens, window):
    """The first clip's log-probabilities for each token."""
    model = prepare(model, precision)
    with decoding(model, precision):
        cross = cross_cache(model, encode(model, clips, window))
        hidden = model.network.decoder(torch.tensor([tokens] * len(clips)), cross)
        return model.network.decoder.logits(hidden[0]).log_softmax(dim=-1)


@needs_int8
@pytest.mark.parametrize(("has_bf16", "window"), [(False, "full"), (False, "sampled"), (True, "full")])
def test_int8_keeps_whispers_predictions(whisper_tiny, monkeypatch, has_bf16, window):
    monkeypatch.setattr(quantize, "has_bf16", lambda: has_bf16)
    monkeypatch.setattr(quantize, "attend_by_heads", by_heads := Mock(wraps=quantize.attend_by_heads))
    whisper_tiny, gaps = copy.deepcopy(whisper_tiny), []  # The original may keep an earlier int8 copy.
    for row in read_jsonl(DEMO / "train.jsonl")[:2]:
        audio, tokens = (
            from_array(*read_audio(DEMO / row["audio_filepath"])),
            whisper_tiny.tokenizer.encode(row["text"]),
        )
        prompt = whisper_tiny.prompt.encode(whisper_tiny.prompt.resolve({"source_lang": "en"}))
        exact, ours = (scored(whisper_tiny, p, [audio], prompt + tokens, window) for p in ("fp32", "int8"))
        gaps += (exact.exp() * (exact - ours)).sum(dim=-1)[len(prompt) - 1 :].tolist()
    assert 0 < np.mean(gaps) < 0.01
    assert by_heads.called == has_bf16


@needs_int8
def test_int8_gives_a_clip_the_same_numbers_in_any_batch(whisper_tiny):
    clips = [sound(1.3), sound(4, 1), sound(0.4, 2)]
    alone, together = (scored(whisper_tiny, "int8", own, [5, 6], "fit") for own in (clips[:1], clips))
    assert torch.equal(alone, together)


@needs_int8
@pytest.mark.parametrize(("window", "count"), [("sampled", 3), ("full", 7)])
def test_a_window_gets_the_same_numbers_alone_and_in_a_batch(
    whisper_tiny, three_cores, window, count, monkeypatch
):
    if preparing.has_amx():  # Its bf16 products sum in an order that follows the number of threads.
        monkeypatch.setattr(quantize, "has_bf16", lambda: False)
        whisper_tiny = copy.deepcopy(whisper_tiny)
    torch.set_num_threads(count)
    clips = [sound(1.3 + seed, seed) for seed in range(count)]
    shared, own = (scored(whisper_tiny, "int8", some, [5, 6], window) for some in (clips[:1], clips))
    assert torch.equal(shared, own)


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that is compiled, each of which must be whole."""
    made = []
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, fullgraph=True, backend=lambda g, _: made.append(g) or g)
    )
    yield made
    torch.compiler.reset()


def test_compiling_changes_no_text_and_is_not_repeated_for_new_lengths(model, graphs):
    model.window = "fit"
    model.network.decoder.embedding.data[model.tokenizer.eos_id] *= 4  # So that most texts end.
    for lengths in ([1, 2, 0.3], [7, 0.5], [3, 1, 4, 1.5, 9, 2.6]):
        assert texts(model, lengths, compile=True) == texts(model, lengths)
        assert len(graphs) == 2  # An encoder layer, and the step.


@pytest.mark.parametrize("options", [{"window": "sampled"}, {"precision": "bf16"}])
def test_compiling_a_thinned_window_is_not_repeated_for_new_lengths(model, graphs, options):
    counts = []
    for lengths in ([1, 30, 2], [7, 0.5, 12], [3, 29.9, 21, 1.5]):
        compiled = texts(model, lengths, compile=True, **options)
        # The static decoder rounds differently in bf16, and a random model is full of near-ties.
        assert "precision" in options or compiled == texts(model, lengths, **options)
        counts.append(len(graphs))
    # The step, and a layer that is whole, thins or is thinned.
    assert counts == [4, 4, 4]


def test_the_whole_whisper_encoder_is_one_graph_for_all_lengths(model, graphs):
    encoder = torch.compile(model.network.encoder, dynamic=True)
    for frames in (100, 222, 3000):
        inputs = torch.randn(3, 80, frames), torch.tensor([frames, 40, 60])
        with torch.no_grad():
            (ours, lengths), (plain, plain_lengths) = encoder(*inputs), model.network.encoder(*inputs)
        is_real = length_mask(plain_lengths, frames // 2)
        torch.testing.assert_close((ours[is_real], lengths), (plain[is_real], plain_lengths))
    assert len(graphs) == 1


def test_a_compiler_that_fails_is_named(model, monkeypatch):
    def broken(*_):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    with pytest.raises(InputError, match=r"no C\+\+ compiler.*Leave out --compile"):
        texts(model, [1], compile=True)


def test_reading_ahead_changes_no_result_and_leaves_no_thread(model, tmp_path, monkeypatch):
    paths = [write_wav(tmp_path / f"{i}.wav", sound(s, i)) for i, s in enumerate([1, 70, 2, 0.5, 3])]
    write_wav(paths[2], np.full(RATE, np.nan))
    model.window = "fit"

    def run(is_ahead):
        monkeypatch.setattr(transcribe, "_pays_to_prefetch", lambda _: is_ahead)
        batches = []
        nemo_like.transcribe(model, paths, batch_size=2, vad=False, on_batch=batches.append)
        return batches

    assert (batches := run(True)) == run(False)
    assert sum("error" in result for batch in batches for result in batch.values()) == 1
    assert not any(thread.name.startswith("read-ahead") for thread in threading.enumerate())


def test_a_job_from_before_compile_was_an_option_continues(model, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    rows = [{"audio_filepath": str(write_wav(tmp_path / f"{i}.wav", sound(1, i)))} for i in range(2)]
    run = partial(
        nemo_like.transcribe, model, write_rows(tmp_path / "m.jsonl", rows), output=tmp_path / "o.txt"
    )
    with pytest.raises(KeyboardInterrupt):
        run(batch_size=1, on_batch=interrupt)
    assert "compile" not in json.loads((tmp_path / "o.txt.partial/job.json").read_text())
    assert run().statistics["num_resumed"] == 1


def test_auto_leaves_a_network_that_was_cast_as_it_is(tmp_path):
    make_whisper(tmp_path, d_model=256, encoder_layers=1, decoder_layers=1, max_source_positions=100)
    model = nemo_like.load(tmp_path, device="cpu")
    model.network.double()
    texts = [model.transcribe(sound(0.5), 16_000, language="en", precision=p).text for p in ("auto", "fp32")]
    assert texts[0] == texts[1]
    with pytest.raises(InputError, match="int8 is made from fp32"):
        model.transcribe(sound(0.5), 16_000, precision="int8")
