import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import nemo_like
from nemo_like import InputError
from nemo_like.formats.load import model_files
from tests.helpers import ROOT, make_whisper, same_weights

NAME, OLD, NEW = "someone/whisper", "a1" * 20, "b2" * 20


class Handler(BaseHTTPRequestHandler):
    """One repository of the Hub. Each commit is a folder under the server's `root`."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        if hub.is_down:
            return None
        match = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(\w+)/([^/]+)/?(.*))?", path)
        if match is None:
            return self.reply(404, X_Error_Code="RepoNotFound")
        revision = unquote(match[2] or "main")
        if not (folder := hub.root / hub.refs.get(revision, revision)).is_dir():
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if match[1] != "resolve":
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            return self.reply(200, json.dumps({"id": NAME, "sha": folder.name, "siblings": files}).encode())
        if not (folder / match[3]).is_file():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=folder.name)
        content = (folder / match[3]).read_bytes()
        return self.reply(200, content, ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit=folder.name)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub, which the real client talks to, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.refs, server.asked, server.is_down = tmp_path / "hub", {"main": NEW}, [], False
        server.main, url = server.root / NEW, f"http://127.0.0.1:{server.server_port}"
        server.main.mkdir(parents=True)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["unreachable", "HF_HUB_OFFLINE"])
def go_offline(request, hub, monkeypatch):
    if request.param == "unreachable":
        return lambda: setattr(hub, "is_down", True)
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def cache(folder, revision, but=()):
    """As any other program fills the cache."""
    for file in folder.iterdir():
        if file.name not in but:
            hf_hub_download(NAME, file.name, revision=revision)


def write_adapter(folder, base, **config):
    folder.mkdir(parents=True, exist_ok=True)
    config |= {"peft_type": "LORA", "base_model_name_or_path": str(base), "lora_alpha": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.decoder.layers.0.self_attn.q_proj"
    weights = {f"{layer}.lora_A.weight": torch.ones(1, 32), f"{layer}.lora_B.weight": torch.ones(32, 1)}
    torch.save(weights, folder / "adapter_model.bin")
    return folder


def assert_loads_unasked(hub, name, expected):
    hub.asked.clear()
    assert same_weights(nemo_like.load(name), expected) and not hub.asked


def test_a_sharded_hub_model_is_fetched_once_without_its_other_copies(hub):
    make_whisper(hub.main, shard="40KB")
    (hub.main / "pytorch_model.bin").write_bytes(b"a second copy")
    (hub.main / "generation_config.json").unlink()
    expected = nemo_like.load(hub.main)
    assert same_weights(nemo_like.load(NAME), expected)
    assert not any("pytorch_model.bin" in path for path in hub.asked)
    assert_loads_unasked(hub, NAME, expected)
    assert_loads_unasked(hub, NAME.upper(), expected)


def test_our_own_folder_loads_from_the_hub(hub, model):
    model.save(hub.main)
    assert same_weights(nemo_like.load(NAME), model)
    assert_loads_unasked(hub, NAME, model)


@pytest.mark.parametrize("name", ["someone/missing", f"{NAME}@gone", f"{NAME}@../x", "./no/such/folder"])
def test_a_missing_model_is_named(hub, name):
    with pytest.raises(InputError, match=name):
        nemo_like.load(name)


def test_a_nemo_archive_of_any_name_loads_from_the_hub_and_then_from_the_cache(hub, canary):
    nemo_like.export(canary, hub.main / "model.nemo", to="nemo", check=False)
    (hub.main / "config.json").write_text("{}")
    assert same_weights(nemo_like.load(NAME), canary)
    assert not any("config.json" in path for path in hub.asked)
    assert_loads_unasked(hub, NAME, canary)


def test_an_adapter_loads_from_the_hub_and_then_from_the_cache(hub, tiny, model):
    (write_adapter(hub.main, tiny) / "optimizer.pt").write_bytes(b"not needed")
    expected = nemo_like.load(hub.main)
    assert same_weights(nemo_like.load(NAME), expected) and not same_weights(expected, model)
    assert not any("optimizer.pt" in path for path in hub.asked)
    assert_loads_unasked(hub, NAME, expected)


def test_each_revision_is_its_own_model(hub, tiny, model, tmp_path):
    shutil.copytree(tiny, hub.root / OLD)
    make_whisper(hub.main, init_std=0.1)
    hub.refs |= {"v1.0": OLD, "refs/pr/3": OLD}
    for revision in ("v1.0", "refs/pr/3"):
        assert same_weights(nemo_like.load(f"{NAME}@{revision}"), model)
    assert not same_weights(nemo_like.load(NAME), model)
    for revision in ("v1.0", "refs/pr/3", OLD, OLD[:7]):
        assert_loads_unasked(hub, f"{NAME}@{revision}", model)
    expected = nemo_like.load(write_adapter(tmp_path / "local", tiny))
    assert_loads_unasked(hub, write_adapter(tmp_path / "pinned", NAME, revision="v1.0"), expected)


def test_offline_the_last_whole_commit_stands_in_for_the_main_branch(hub, go_offline, tiny, model, caplog):
    cache(shutil.copytree(tiny, hub.root / OLD), OLD)
    make_whisper(hub.main, init_std=0.1)
    cache(hub.main, "main", but=["model.safetensors"])
    go_offline()
    assert same_weights(nemo_like.load(NAME), model) and f"cached commit {OLD[:7]}" in caplog.text
    with pytest.raises(InputError, match="only partly in the cache"):
        nemo_like.load(f"{NAME}@{NEW}")
    with pytest.raises(InputError, match="the Hub did not supply it"):
        nemo_like.load(f"{NAME}@v2")


def test_offline_the_tokenizer_may_be_another_commits(hub, go_offline, tiny, model, caplog):
    cache(shutil.copytree(tiny, hub.root / OLD), OLD, but=["tokenizer.json", "generation_config.json"])
    cache(shutil.copytree(tiny, hub.main, dirs_exist_ok=True), "main", but=["model.safetensors"])
    go_offline()
    assert same_weights(nemo_like.load(f"{NAME}@{OLD}"), model) and "no generation_config" in caplog.text


def test_a_file_whose_blob_has_gone_is_fetched_again(hub, tiny, model):
    cache(shutil.copytree(tiny, hub.main, dirs_exist_ok=True), "main")
    Path(hf_hub_download(NAME, "model.safetensors")).resolve().unlink()
    assert same_weights(nemo_like.load(NAME), model)


@pytest.fixture
def trained(tiny, tmp_path):
    """A Trainer's output folder: the processor, and a checkpoint that lacks it."""
    checkpoint = shutil.copytree(tiny, tmp_path / "out" / "checkpoint-500")
    (checkpoint / "tokenizer.json").rename(checkpoint.parent / "tokenizer.json")
    return checkpoint


def test_a_trainers_checkpoint_takes_its_parents_tokenizer(trained, model, monkeypatch):
    assert same_weights(nemo_like.load(trained), model)
    shutil.copytree(trained, trained.with_name("checkpoint-1000"))
    with pytest.raises(InputError, match=r"such as .*checkpoint-1000"):
        nemo_like.load(trained.parent)
    with pytest.raises(InputError, match="has no tokenizer"):
        nemo_like.load(shutil.copytree(trained, trained.with_name("unrelated")))
    monkeypatch.chdir(trained)
    assert same_weights(nemo_like.load("."), model)


def test_an_adapters_checkpoint_lends_its_parents_tokenizer_to_its_base(trained, tiny, tmp_path):
    base = trained.rename(tmp_path / "base")
    expected = nemo_like.load(write_adapter(tmp_path / "whole", tiny))
    assert same_weights(nemo_like.load(write_adapter(trained, base)), expected)


def test_a_models_files_include_all_that_it_is_read_from(trained, tmp_path):
    own = [trained, trained.parent / "tokenizer.json"]
    assert model_files(trained) == own
    assert model_files(write_adapter(tmp_path / "adapter", trained)) == [tmp_path / "adapter", *own]
    assert model_files(write_adapter(tmp_path / "loop", tmp_path / "loop")) == [tmp_path / "loop"]
    (tmp_path / "bad.ckpt").write_text("damaged")
    assert model_files(tmp_path / "bad.ckpt") == [tmp_path / "bad.ckpt"]
    assert model_files(tmp_path / "gone") == []


@pytest.mark.parametrize("part", [".", "model", "adapter", "checkpoints/last.ckpt"])
def test_any_model_of_a_run_has_the_whole_run(part):
    run = ROOT / "tests/stored/3/run"
    assert run in model_files(run / part)


def test_a_checkpoint_that_is_an_adapter_has_its_base(tiny, tmp_path):
    torch.save({"nemo_like": {"adapter": {"base": str(tiny)}}}, tmp_path / "last.ckpt")
    assert model_files(tmp_path / "last.ckpt") == [tmp_path / "last.ckpt", tiny]


def test_a_hub_models_files_are_found_without_the_hub(hub, tiny, tmp_path):
    assert model_files(NAME) == [] == hub.asked
    cache(write_adapter(hub.main, tiny), "main")
    hub.asked.clear()
    assert model_files(NAME) == [tmp_path / "cache/models--someone--whisper", tiny] and not hub.asked
