import threading

import numpy as np
import pytest
import torch
from lhotse import CutSet, Recording, SupervisionSegment

from nemo_like import InputError, PromptedAudioToTextLhotseDataset
from nemo_like.audio.io import read_audio
from nemo_like.data.dataset import collate
from nemo_like.logging import profile_stages
from tests.helpers import RATE, sound, write_wav


@pytest.fixture
def make_cut(tmp_path):
    def make(name, text="hi", seconds=1.0, language="en", **custom):
        cut = Recording.from_file(write_wav(tmp_path / f"{name}.wav", sound(seconds, len(text)))).to_cut()
        cut.supervisions = [SupervisionSegment(name, name, 0, seconds, text=text, language=language)]
        cut.custom = custom or None
        return cut

    return make


@pytest.fixture
def dataset(model):
    return PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)


def rows(batch, name):
    pairs = zip(getattr(batch, name), getattr(batch, f"{name}_lens"), strict=True)
    return [values[:length].tolist() for values, length in pairs]


def prompt(model, language, task):
    names = ("startoftranscript", language, task, "notimestamps")
    return [model.tokenizer.token_id(f"<|{name}|>") for name in names]


def test_each_cut_has_its_own_prompt(model, dataset, make_cut):
    cuts = [make_cut("a", "hallo", 2, "de"), make_cut("b", "hi", source_lang="ja", target_lang="en")]
    batch = dataset[CutSet.from_cuts(cuts)]
    prompts = [prompt(model, "de", "transcribe"), prompt(model, "ja", "translate")]
    texts = [model.tokenizer.encode(text) for text in ("hallo", "hi")]
    assert rows(batch, "prompt") == prompts and rows(batch, "transcript") == texts
    assert rows(batch, "prompted_transcript") == [
        [*p, *t, model.tokenizer.eos_id] for p, t in zip(prompts, texts, strict=True)
    ]
    assert batch.audio_lens.tolist() == [2 * RATE, RATE] and not batch.audio[1, RATE:].any()
    inputs, outputs = batch.get_decoder_inputs_outputs()
    assert inputs[0].tolist() == prompts[0] + texts[0] and torch.equal(inputs[:, 1:], outputs[:, :-1])


def test_supervisions_are_tokenised_in_their_own_language_and_in_time_order(
    model, dataset, make_cut, monkeypatch
):
    cut = make_cut("a", seconds=2)
    cut.supervisions = [
        SupervisionSegment("2", "a", 1, 1, text="second", language="en"),
        SupervisionSegment("1", "a", 0, 1, text="erste", language="de"),
    ]
    calls, encode = [], model.tokenizer.encode
    monkeypatch.setattr(model.tokenizer, "encode", lambda *args: calls.append(args) or encode(*args))
    batch = dataset[[cut]]
    assert calls == [("erste", "de"), ("second", "en")]
    assert model.tokenizer.decode(batch.transcript[0]) == "erste second"
    assert rows(batch, "prompt") == [prompt(model, "de", "transcribe")]


def test_tokenised_cuts_are_not_formatted_again(model, dataset, make_cut):
    ids = {"input_ids": torch.tensor([1, 2, 3, 4]), "context_ids": np.array([1, 2]), "answer_ids": [3]}
    batch = dataset[[make_cut("a", language="unknown", **ids), make_cut("b")]]
    assert [rows(batch, name)[0] for name in ("prompted_transcript", "prompt", "transcript")] == [
        [1, 2, 3, 4],
        [1, 2],
        [3],
    ]
    assert rows(batch, "transcript")[1] == model.tokenizer.encode("hi")


def test_a_cut_that_fails_leaves_and_the_rest_stay_matched(model, dataset, make_cut, tmp_path, caplog):
    cuts = [make_cut("a", "one"), make_cut("b", "three"), make_cut("c", "eleven", 2)]
    (tmp_path / "b.wav").write_bytes(b"no longer audio")
    batch = dataset[cuts]
    assert [cut.id for cut in batch.cuts] == ["a", "c"]
    assert [model.tokenizer.decode(ids) for ids in rows(batch, "transcript")] == ["one", "eleven"]
    np.testing.assert_array_equal(batch.audio[1], sound(2, len("eleven")))
    [problem] = batch.skipped
    assert problem.where == "cut b" and "b.wav" in problem.reason and "cut b" in caplog.text
    assert dataset[cuts[1:2]].audio.shape == (0, 0)


@pytest.mark.parametrize("language", [None, "xx"])
def test_a_cut_without_a_usable_language_is_named(dataset, make_cut, language):
    with pytest.raises(InputError, match=r"cut a: .*language"):
        dataset[[make_cut("a", language=language)]]


def test_returned_cuts_hold_no_audio_and_keep_their_fields(model, dataset, make_cut):
    plain = make_cut("a", topic="news").move_to_memory()
    mixed = make_cut("b", topic="sport", lang="de").move_to_memory()
    mixed = mixed.mix(make_cut("noise", "", lang="ja").move_to_memory(), snr=10)
    mixed.grade = 3
    batch = dataset[CutSet.from_cuts([plain, mixed])]
    first, second = batch.cuts
    assert first.topic == "news" and second.grade == 3 and second.topic == "sport"
    assert not first.is_in_memory and not any(track.cut.is_in_memory for track in second.tracks)
    assert rows(batch, "prompt")[1] == prompt(model, "de", "transcribe")
    assert plain.is_in_memory and mixed.tracks[0].cut.is_in_memory


def test_chunking_a_batch(model, make_cut):
    cuts = [make_cut("a", "long", 59, "de"), make_cut("b", "short", 30), make_cut("c", "again", 31)]
    batch = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt, enable_chunking=True)[cuts]
    assert batch.chunk_cut_index.tolist() == [0, 0, 1, 2, 2]
    assert batch.chunk_offset.tolist() == [0, 29, 0, 0, 19]
    assert (batch.audio_lens / RATE).tolist() == [30, 30, 30, 20, 12]
    assert rows(batch, "prompt") == [
        prompt(model, code, "transcribe") for code in ("de", "de", "en", "en", "en")
    ]
    assert len(batch.cuts) == len(batch.transcript) == len(batch.prompted_transcript) == 3
    np.testing.assert_array_equal(batch.audio[1], sound(59, len("long"))[29 * RATE :])


def test_decomposed_accents_give_the_same_tokens(dataset, make_cut):
    first, second = rows(dataset[[make_cut("a", "caf\u00e9"), make_cut("b", "cafe\u0301")]], "transcript")
    assert first == second


def test_clips_that_are_read_side_by_side_keep_their_order_and_fail_alone(
    dataset, make_cut, three_cores, tmp_path, monkeypatch
):
    cuts = [make_cut(f"c{index}", "a" * index, 2 + index) for index in range(1, 6)]
    (tmp_path / "c3.wav").write_bytes(b"")
    alone, read, threads = [dataset[[cut]] for cut in cuts], read_audio, set()
    monkeypatch.setattr(
        "nemo_like.data.loading.read_audio",
        lambda *args: threads.add(threading.current_thread()) or read(*args),
    )
    batch = dataset[iter(cuts)]
    assert threads and threading.current_thread() not in threads
    for name in ("audio", "transcript"):
        assert rows(batch, name) == [row for each in alone for row in rows(each, name)]
    assert batch.skipped == alone[2].skipped and "c3.wav is empty" in str(*batch.skipped)
    with profile_stages() as seconds:
        dataset[cuts]
    assert seconds["read"] > 0


def test_a_recording_with_no_source_is_skipped(dataset, make_cut):
    cuts = [make_cut(name, seconds=3) for name in "ab"]
    cuts[0].recording.sources = []
    batch = dataset[cuts]
    assert len(batch.audio) == len(batch.skipped) == 1


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
@pytest.mark.parametrize("kind", [list, np.asarray, torch.tensor])
def test_rows_are_padded_as_torch_pads_them(kind, dtype):
    generator = np.random.default_rng(0)
    for count in range(1, 12):
        given = [
            kind(generator.integers(60_000, size=size).tolist()) for size in generator.integers(6, size=count)
        ]
        padded, lengths = collate(given, 7, dtype)
        tensors = [torch.as_tensor(row, dtype=dtype) for row in given]
        expected = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=7)
        torch.testing.assert_close(padded, expected, rtol=0, atol=0)
        assert lengths.tolist() == [len(row) for row in given]
