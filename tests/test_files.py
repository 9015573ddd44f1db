import gzip
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.files import read_text

SENTENCES = {
    "cp1251": "Завтра утром мы поедем на вокзал встречать бабушку.",
    "koi8-r": "Завтра утром мы поедем на вокзал встречать бабушку.",
    "cp1250": "Příští týden pojedeme vlakem k babičce na venkov.",
    "cp1252": "Der Bäcker öffnet früh, und die Straße ist noch leer.",
    "mac-roman": "Der Bäcker öffnet früh, und die Straße ist noch leer.",
    "cp1253": "Αύριο το πρωί θα πάμε στον σταθμό με τα παιδιά.",
    "cp1254": "Yarın sabah çocuklarla birlikte dışarı çıkacağız.",
    "cp1256": "سنذهب غدا إلى المحطة مع الأطفال في الصباح.",
    "cp932": "明日の朝、駅まで祖母を迎えに行きます。",
    "iso2022_jp": "明日の朝、駅まで祖母を迎えに行きます。",
    "gbk": "明天早上我们去火车站接奶奶。",
    "big5": "明天早上我們去火車站接奶奶。",
    "cp949": "내일 아침에 우리는 할머니를 만나러 역에 갑니다.",
    "utf-8": "明日の朝、駅まで祖母を迎えに行きます。",
}


@pytest.mark.parametrize("num_plain_rows", [0, 20_000])
@pytest.mark.parametrize("encoding", SENTENCES)
def test_one_sentence_tells_the_encoding_however_late_it_comes(tmp_path, encoding, num_plain_rows):
    text = (
        "path,text\n" + "clips/a.wav,that is okay then\n" * num_plain_rows + f"b.wav,{SENTENCES[encoding]}\n"
    )
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t.csv") == text


def test_a_late_letter_in_one_long_gzipped_line(tmp_path):
    text = json.dumps([{"text": "okay"}] * 30_000 + [{"text": SENTENCES["cp1251"]}], ensure_ascii=False)
    (tmp_path / "m.json.gz").write_bytes(gzip.compress(text.encode("cp1251")))
    assert read_text(tmp_path / "m.json.gz") == text


def test_a_guess_is_shown_with_the_words_that_it_gives(tmp_path, capsys):
    (tmp_path / "t.csv").write_bytes(
        ("a.wav,that is okay then\n" * 300 + SENTENCES["cp1251"]).encode("cp1251")
    )
    last_line = read_text(tmp_path / "t.csv").splitlines()[-1]
    said = capsys.readouterr().err
    assert last_line[:20] in said and "--encoding" in said


@pytest.mark.parametrize("text", ["", "one +AGE- two", "a ~{<:Ky2;S{~} b", "a.wav,end\n\x1a"])
def test_ascii_is_read_as_it_is(tmp_path, capsys, text):
    (tmp_path / "a.txt").write_text(text)
    assert read_text(tmp_path / "a.txt") == text and not capsys.readouterr().err


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf"]) | st.sampled_from("ab ,\n"), max_size=30),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.txt").write_bytes(text.encode(encoding))
        assert read_text(Path(folder, "a.txt")) == read_text(Path(folder, "a.txt"), "utf-8") == text


def test_a_named_encoding_wins_over_detection_but_not_over_a_mark(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes("é".encode())
    (tmp_path / "b.txt").write_bytes("é".encode("utf-16"))
    assert [read_text(tmp_path / name, "cp1252") for name in ("a.txt", "b.txt")] == ["Ã©", "é"]
    assert not capsys.readouterr().err


def test_a_folder_of_files_in_one_encoding_is_announced_once(tmp_path, capsys):
    texts = ["On va à Paris demain.", "Grüß dich, Zoë", "Il est déjà là.", "Où est la fenêtre ?"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_bytes(text.encode("cp1252"))
    assert [read_text(tmp_path / f"{number}.txt") for number in range(4)] == texts
    assert capsys.readouterr().err.count("is not Unicode") == 1


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs a path for a pipe")
def test_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, SENTENCES["cp1251"].encode("cp1251"))
    os.close(writing)
    assert read_text(Path(f"/dev/fd/{reading}")) == SENTENCES["cp1251"]
    os.close(reading)


@pytest.mark.parametrize("encoding", ["utf-8", "cp932", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_a_line_that_is_longer_than_the_sample(tmp_path, encoding, shift):
    text = "a" * shift + SENTENCES["cp932"] * 5_000
    (tmp_path / "a.txt").write_bytes(("path,text\n" + text).encode(encoding))
    assert read_text(tmp_path / "a.txt") == "path,text\n" + text
