"""Uploads, and requests that OpenAI's client would not make."""

import http.client
import io
import json
import time
from urllib.parse import urlsplit

import soundfile

from tests.helpers import RATE, sound

PATH = "/v1/audio/transcriptions"
MULTIPART = {"Content-Type": "multipart/form-data; boundary=edge"}


def wav(seconds, format="WAV"):
    content = io.BytesIO()
    soundfile.write(content, sound(seconds), RATE, format=format)
    return content.getvalue()


def ask(client, file, **fields):
    return client.audio.transcriptions.create(model="whisper-1", file=file, **fields)


def form(content):
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename=""\r\n\r\n'
    return head + content + b"\r\n--edge--\r\n"


def send(url, body, headers=MULTIPART, path=PATH):
    """The connection, before the answer is read. A `body` that is an iterator is sent in chunks."""
    connection = http.client.HTTPConnection(urlsplit(str(url)).netloc, timeout=90)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def answer(connection):
    response = connection.getresponse()
    content = json.loads(response.read())
    connection.close()
    return response.status, content


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)
