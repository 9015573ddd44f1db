"""The real client, against a stand-in Hub."""

import socket

import pytest
from huggingface_hub import constants

import nemo_like
from nemo_like.export.runtime import Runtime
from tests.export.hub_uploads import taking_uploads


@pytest.fixture
def hub(monkeypatch):
    def only_the_stand_in(host, port, *others, resolve=socket.getaddrinfo, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"not the stand-in: {host}")
        return resolve(host, port, *others, **options)

    with taking_uploads() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        yield server.repos


@pytest.fixture
def push(hub, cli, tiny, tmp_path):
    return lambda *flags: cli("export", tiny, tmp_path / "out", "--to", "transformers", *flags)


@pytest.mark.parametrize(("flags", "is_private"), [([], True), (["--public"], False)])
def test_the_whole_folder_goes_up_and_is_private_by_default(hub, push, tmp_path, flags, is_private):
    code, _, messages = push("--no-check", "--push", "tuned", *flags)
    assert code == 0 and "/me/tuned" in messages and "licence is not known" in messages
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert hub == {"me/tuned": {"private": is_private, "files": files}} and "README.md" in files


def test_a_lone_archive_goes_up_with_a_card(hub, canary, tmp_path):
    hub["me/canary"] = {"private": True, "files": {}}
    archive = nemo_like.export(canary, tmp_path / "a.nemo", to="nemo", check=False, push="me/canary")
    files = hub["me/canary"]["files"]
    assert files["model.nemo"] == archive.read_bytes() and b"trained from scratch" in files["README.md"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--push", "me/open"], "exists and is public"),
        (["--push", "others/tuned"], "hf auth login"),
        (["--push", "a/b/c"], "cannot name a Hub repository"),
        (["--public"], "Name one with --push"),
    ],
)
def test_an_upload_that_cannot_work_is_refused_before_anything_is_written(
    hub, push, tmp_path, flags, message
):
    hub["me/open"] = {"private": False, "files": {}}
    code, _, messages = push(*flags)
    assert code == 2 and message in messages
    assert not (tmp_path / "out").exists() and hub == {"me/open": {"private": False, "files": {}}}


def test_a_failed_upload_keeps_the_export(push, tmp_path):
    code, _, messages = push("--no-check", "--push", "me/full")
    assert code == 2 and "hf upload me/full" in messages
    assert nemo_like.load(tmp_path / "out").num_parameters


def test_an_export_that_does_not_run_is_not_uploaded(hub, push, monkeypatch):
    monkeypatch.setattr(Runtime, "load", lambda *_: 1 / 0)
    code, _, messages = push("--push", "me/tuned")
    assert code == 2 and "was not uploaded" in messages and not hub["me/tuned"]["files"]
