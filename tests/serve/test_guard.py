"""Who may ask, the limits, what an upload cannot make the server do, and how it stops."""

import io
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import openai
import psutil
import pytest
import soundfile

from nemo_like.audio import ffmpeg
from nemo_like.audio.io import AudioInfo
from nemo_like.serve import guard, upload
from tests.audio.helpers import encode
from tests.helpers import ROOT, sound, write_wav
from tests.serve.clients import MULTIPART, answer, ask, form, send, wait_until, wav


def refusal(client, content, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        ask(client, content, **fields)
    return caught.value.status_code, caught.value.body["message"]


def test_with_no_key_it_answers_only_programs_on_this_machine(start):
    url = start().base_url
    assert url.host == "127.0.0.1"
    for headers, status in (({}, 200), ({"Origin": "null"}, 403), ({"Host": "other.invalid"}, 403)):
        assert answer(send(url, None, headers, "/v1/models"))[0] == status
    assert answer(send(url, form(wav(1)), MULTIPART | {"Origin": "https://other.invalid"}))[0] == 403
    assert answer(send(url, None, {}, "/v1/chat"))[1]["error"]["code"] == "unknown_url"


def test_a_key_guards_all_but_the_health_check(start, network, tmp_path, capsys):
    (tmp_path / "key").write_text("sesame\n")
    client = start(api_key_file=tmp_path / "key")
    assert refusal(client, wav(1))[0] == 401
    for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": "Bearer"}):
        assert answer(send(client.base_url, None, headers, "/v1/models?key=sesame"))[0] == 401
    assert answer(send(client.base_url, None, {}, "/health")) == (200, {"status": "ok"})
    assert ask(client.with_options(api_key="sesame"), wav(1)).text == "1"
    assert "sesame" not in capsys.readouterr().err


def test_what_cannot_be_started_gets_one_line(cli, start, tiny, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    for flags, remedy in (
        (["--port", start().base_url.port], "is in use"),
        (["--max-queue", 0], "1 or more"),
        (["--api-key-file", tmp_path / "empty"], "one line of ASCII"),
        (["--port", 0, "--language", "xx"], "model lacks"),
    ):
        code, _, message = cli("serve", tiny, *flags)
        assert (code, len(message.strip().splitlines())) == (2, 1) and remedy in message
    asked = []

    def note_and_refuse(place, family):
        asked.append(place)
        raise PermissionError

    monkeypatch.setattr(socket, "create_server", note_and_refuse)
    assert "needs an API key" in cli("serve", tiny, "--host", "0.0.0.0")[2] and not asked
    monkeypatch.setenv("NEMO_LIKE_API_KEY", "sesame")
    cli("serve", tiny, "--host", "0.0.0.0")
    assert asked == [("0.0.0.0", 8000)]
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'nemo_like[serve]'" in cli("serve", tiny)[2]


def test_an_upload_past_the_limit_gets_413_with_or_without_a_length(start, network):
    client, large = start(max_upload_mb=0.1), form(bytes(20_000_000))
    assert refusal(client, large) == (
        413,
        "The upload is over 0.1 MB, this server's limit. Compress it, or send parts.",
    )
    assert answer(send(client.base_url, b"", MULTIPART | {"Content-Length": "900000000"}))[0] == 413
    assert answer(send(client.base_url, iter([large]), MULTIPART | {"Connection": "close"}))[0] == 413
    assert answer(send(client.base_url, iter([form(wav(2))])))[1]["text"] == "2"


def test_a_full_queue_gets_429_at_once_and_a_stalled_upload_loses_its_place(start, network, monkeypatch):
    client = start(max_queue=1)
    network.is_open.clear()
    first = send(client.base_url, form(wav(1)))
    assert network.has_begun.wait(60) and refusal(client, wav(2))[0] == 429
    assert client.models.list().data
    network.is_open.set()
    assert answer(first)[0] == 200
    with monkeypatch.context() as patch:
        patch.setattr(guard, "_MAX_STALL_SECONDS", 0.05)
        assert answer(send(client.base_url, b"--edge", MULTIPART | {"Content-Length": "99"}))[0] == 408
    assert ask(client, wav(2)).text == "2"


def silence(seconds, rate):
    content = io.BytesIO()
    soundfile.write(content, np.zeros(round(seconds * rate), np.int16), rate, format="FLAC")
    return content.getvalue()


def with_a_jump(seconds):
    content = io.BytesIO()
    with av.open(content, "w", format="matroska") as container:
        stream = container.add_stream("pcm_s16le", rate=8_000, layout="mono")
        for start in (0, seconds, seconds + 1):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 8_000), np.int16), format="s16", layout="mono")
            frame.sample_rate, frame.pts = 8_000, start * 8_000
            container.mux(stream.encode(frame))
    return content.getvalue()


def test_a_small_upload_that_lasts_hours_is_refused_before_it_is_decoded(start, network, monkeypatch):
    client = start()
    monkeypatch.setattr(ffmpeg, "decode", None)
    for content in (silence(7_300, 1_000), with_a_jump(9_000), silence(3_700, 1_000) * 2):
        assert len(content) < 100_000
        assert refusal(client, content) == (
            413,
            "The audio lasts over 2:00:00, this server's limit. Send it in parts.",
        )
    assert refusal(client, silence(1, 384_000))[0] == 400 and not network.batches


def test_the_limit_holds_if_a_header_understates_the_length(start, network, monkeypatch):
    monkeypatch.setattr(upload, "estimate_audio", lambda *_: AudioInfo(16_000, 1, 1))
    client = start(max_audio_seconds=2)
    assert refusal(client, wav(3))[0] == 413 and ask(client, wav(2)).text == "2"


def test_a_damaged_upload_gets_400_and_costs_no_other_request(start, network, tmp_path):
    client, m4a = start(), encode(tmp_path / "a.m4a", sound(1, rate=48_000)).read_bytes()
    not_numbers = write_wav(tmp_path / "a.wav", np.full(9_000, np.nan)).read_bytes()
    network.is_open.clear()
    other = send(client.base_url, form(m4a))
    for content in (b"", b"junk" * 500, wav(4)[:64_044], wav(4, "FLAC")[:40_000], m4a[:3_000], not_numbers):
        status, message = refusal(client, content, stream=len(content) > 50_000)
        assert status == 400 and message.startswith(("The file ", "The audio ")), message
    assert answer(send(client.base_url, b"--edge\r\njunk"))[0] == 400
    network.is_open.set()
    assert answer(other)[1]["text"] == "1"
    allowed = ask(client, wav(4)[:64_044], extra_body={"allow_damage": True})
    assert allowed.text == "2" and "cut off at 2.0 s" in allowed.warning


def test_nothing_that_a_request_names_is_opened(start, network, tmp_path):
    client, own = start(), write_wav(tmp_path / "private.wav", sound(1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (str(own), f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"):
            dash = '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period><AdaptationSet>'
            for name, text in {
                "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
                "a.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
                "a.mpd": f'{dash}<Representation mimeType="audio/wav"><BaseURL>{target}</BaseURL>',
                target: "not audio",
            }.items():
                assert refusal(client, (name, text.encode()))[0] == 400
            for body, kind in (
                (f"file={target}", "x-www-form-urlencoded"),
                (f'{{"file": "{target}"}}', "json"),
            ):
                status, content = answer(send(client.base_url, body, {"Content-Type": f"application/{kind}"}))
                assert status == 400 and "No URL or path is opened" in content["error"]["message"]
            assert (
                answer(send(client.base_url, form(target.encode()).replace(b'; filename=""', b"")))[0] == 400
            )
        assert not select.select([listener], [], [], 0)[0] and not network.batches


def test_a_prompt_or_hotword_that_is_a_path_stays_text(start, network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("private")
    seen, clip = [], upload.Upload.clip
    monkeypatch.setattr(upload.Upload, "clip", lambda *given: seen.append(given[1]) or clip(*given))
    ask(start(), wav(1), prompt="a.txt", extra_body={"hotwords": "a.txt"})
    assert (seen[0].prompt, seen[0].hotwords) == ("a.txt", ("a.txt",))


@pytest.mark.skipif(sys.platform != "linux", reason="it looks at the server's open files")
def test_sigterm_finishes_what_was_accepted_and_no_upload_or_text_is_left(tiny, tmp_path):
    command = [sys.executable, "-m", "nemo_like", "serve", tiny, "--port", "0"]
    environment, large = os.environ | {"TMPDIR": str(tmp_path)}, io.BytesIO()
    soundfile.write(large, sound(2, rate=96_000), 96_000, "DOUBLE", format="WAV")
    body = form(large.getvalue())
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[3]
            connection = send(url, body[:-9], MULTIPART | {"Content-Length": str(len(body))})
            descriptors = Path(f"/proc/{process.pid}/fd")
            wait_until(lambda: any(str(tmp_path) in os.path.realpath(one) for one in descriptors.iterdir()))
            assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
            process.send_signal(signal.SIGTERM)
            wait_until(
                lambda: (
                    not any(one.status == "LISTEN" for one in psutil.Process(process.pid).net_connections())
                )
            )
            connection.send(body[-9:])
            status, content = answer(connection)
            assert (status, process.wait(90)) == (200, 0) and content["text"]
            finishing, logged = process.stderr.read().splitlines()
            assert finishing.startswith("Finishing") and logged.split()[:3] == [
                "POST",
                "/v1/audio/transcriptions",
                "200",
            ]
            assert len(logged.split()) == 5
        finally:
            process.kill()
