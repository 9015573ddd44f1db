"""Who may connect, what is served, and what is left behind."""

import base64
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import nemo_like
from nemo_like.viewer import server
from tests.helpers import ROOT, write_rows
from tests.viewer.corpora import write_corpus


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))[0]


@pytest.fixture(scope="module")
def url(manifest):
    with pytest.MonkeyPatch.context() as patch:
        # Gradio obeys these, and the viewer must not.
        patch.setenv("GRADIO_ALLOWED_PATHS", str(manifest.parent))
        patch.setenv("GRADIO_SERVER_NAME", "0.0.0.0")
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "True")
        with nemo_like.view(manifest, port=0, block=False) as viewer:
            yield viewer.url


def ask(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=90)
    try:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def upload(url, content):
    head = b'--edge\r\nContent-Disposition: form-data; name="files"; filename="a.wav"\r\n\r\n'
    kind = "multipart/form-data; boundary=edge"
    reply = ask(url, "/gradio_api/upload", head + content + b"\r\n--edge--\r\n", content_type=kind)[1]
    return Path(json.loads(reply)[0])


def test_it_listens_on_loopback_with_analytics_off_and_answers_only_its_own_page(url):
    assert urlsplit(url).hostname == "127.0.0.1"
    assert json.loads(ask(url, "/config")[1])["analytics_enabled"] is False
    assert ask(url, "/config", host="other.invalid")[0] == 403
    assert ask(url, "/config", origin="null")[0] == 403
    assert ask(url, "/config", origin=url.rstrip("/"))[0] == 200


def test_the_browser_cannot_make_it_open_a_path(url, manifest):
    own = upload(url, b"sound")
    assert ask(url, f"/gradio_api/file={own}") == (200, b"sound")
    for path in (manifest, own.parent / os.path.relpath(manifest, own.parent), f"{url}config"):
        assert ask(url, f"/gradio_api/file={path}")[0] == 404
        event = {"values": [{"path": str(path), "meta": {"_type": "gradio.FileData"}}], "listener": 0}
        assert ask(url, "/events", json.dumps({"events": [event]}))[0] == 403
    assert ask(url, "/events", "{}")[0] == 400
    for path in (f"/media/{manifest}", "/media/all.wav", f"/gradio_api/proxy={url}config"):
        assert ask(url, path)[0] == 404


def test_uploads_are_bounded(url, monkeypatch):
    monkeypatch.setattr(server, "_MAX_FOLDER_BYTES", 25_000)
    paths = []
    for index in range(4):
        paths.append(upload(url, bytes([index]) * 10_000))
        os.utime(paths[-1], (index, index))
    assert [path.exists() for path in paths] == [False, False, True, True]
    assert ask(url, "/gradio_api/upload", b"", content_length=str(server.MAX_UPLOAD_BYTES + 1))[0] == 413


def test_a_password_guards_every_route(manifest, monkeypatch):
    def credentials(password):
        return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()

    monkeypatch.setenv("NEMO_LIKE_VIEWER_PASSWORD", "sésame")
    with nemo_like.view(manifest, port=0, block=False) as viewer:
        for path in ("/", "/config", "/media/a.wav", "/events"):
            assert ask(viewer.url, path)[0] == 401
        for wrong in (credentials("sesame"), credentials(""), "Basic é"):
            assert ask(viewer.url, "/config", authorization=wrong)[0] == 401
        assert ask(viewer.url, "/config", authorization=credentials("sésame"))[0] == 200


def test_another_address_is_refused_without_a_password(cli, manifest, monkeypatch):
    asked = []

    def note_and_refuse(place, family):
        asked.append(place)
        raise PermissionError

    monkeypatch.setattr(socket, "create_server", note_and_refuse)
    for host in ("0.0.0.0", "", "::"):
        code, _, message = cli("view", manifest, "--host", host)
        assert (code, asked) == (2, [])
        assert "needs a password" in message
    cli("view", manifest, "--host", "0.0.0.0", "--port", 7860, "--password", "secret")
    assert asked == [("0.0.0.0", 7860)]


def test_what_cannot_be_started_gets_one_line(cli, url, manifest, tmp_path, monkeypatch):
    plain = write_rows(tmp_path / "plain.jsonl", [{"audio_filepath": "a.wav"}])
    for arguments, remedy in (
        ([manifest, "--port", urlsplit(url).port], "is in use. Give another with --port"),
        ([manifest, "--port", 70_000], "up to 65535"),
        ([tmp_path / "absent.jsonl"], "does not exist"),
        ([manifest, manifest], "given twice"),
        ([manifest, "--results", plain], "no row with pred_text"),
        ([manifest, *["--results", plain] * 3], "compares two"),
        ([manifest, "--edits", manifest], "is not an edit"),
        ([manifest, plain, "--edits", "e.jsonl"], "one source"),
        ([manifest, "--augment", "echo=1"], "Choose from: speed_change"),
    ):
        code, _, message = cli("view", *arguments, *([] if "--port" in arguments else ["--port", 0]))
        assert (code, len(message.strip().splitlines())) == (2, 1)
        assert remedy in message
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "pip install 'nemo_like[viewer]'" in cli("view", manifest)[2]


def test_the_command_serves_until_it_is_ended_and_leaves_no_files(manifest, tmp_path):
    command = [sys.executable, "-m", "nemo_like", "view", manifest, "--port", "0"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "The viewer is at" in line)
            assert upload(line.split()[4], b"sound").is_relative_to(tmp_path)
            process.send_signal(signal.SIGTERM)
            assert (process.wait(90), process.stderr.read()) == (0, "")
        finally:
            process.kill()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
