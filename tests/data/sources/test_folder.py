import pytest

from nemo_like.data.sources import open_source, read_rows
from tests.data.corpora import (
    CLIPS,
    assert_keeps_the_contract,
    assert_reads_the_clips,
    read,
    rows_of,
    write_clip,
    write_clips,
)
from tests.helpers import sound, write_wav


@pytest.fixture
def folder(tmp_path):
    write_wav(tmp_path / "clips" / "a é.wav", sound(3))
    return tmp_path


def test_a_folder_gives_its_media_in_order_with_the_text_beside_it(folder):
    write_wav(folder / "B.WAV", sound(1))
    (folder / "B.txt").write_bytes("\ufeffone\r\ntwo\r\n".encode())
    (folder / "._B.wav").write_bytes(b"resource fork")
    assert read(folder) == [(1, "one two"), (3, None)]


def test_linked_folders_are_read_once(folder):
    (folder / "set").mkdir()
    for name, target in (("a", folder / "clips"), ("b", folder / "clips"), ("loop", folder / "set")):
        (folder / "set" / name).symlink_to(target)
    assert [row.where for row in read_rows(folder / "set", with_text=False)] == [
        str(folder / "set/a/a é.wav")
    ]


SRT = "1\n00:00:00,500 --> 00:00:01,000\nGrüß\ndich\n\n2\n00:00:01,250 --> 00:00:02,000\n42\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_text_beside_audio(tmp_path, encoding):
    write_clips(tmp_path / "set")
    for name, (_, _, text) in zip(("a.txt", "B.TXT", "c.wav.txt"), CLIPS, strict=True):
        (tmp_path / "set" / name).write_text(text, encoding)
    assert_reads_the_clips(tmp_path / "set", tmp_path)


def test_a_fingerprint_follows_the_text(tmp_path):
    write_clips(tmp_path)
    source = open_source(tmp_path, with_text=True)
    before = source.fingerprint()
    (tmp_path / "a.txt").write_text("new")
    assert source.fingerprint() != before


@pytest.mark.parametrize("name", ["talk.srt", "talk.SRT", "talk.de.srt"])
def test_subtitles_become_the_supervisions_of_one_cut(tmp_path, name):
    write_clip(tmp_path / "set" / "talk.wav", 3)
    (tmp_path / "set" / name).write_text(SRT, "cp1252")
    for data in (tmp_path / "set", tmp_path / "set" / "talk.wav", tmp_path / "set" / name):
        [row] = assert_keeps_the_contract(data, tmp_path)
        cues = [(cue.start, cue.end, cue.text) for cue in row.cut.supervisions]
        assert (row.cut.duration, cues) == (3, [(0.5, 1, "Grüß dich"), (1.25, 2, "42")])


def test_training_prefers_subtitles_to_plain_text_for_a_long_recording(tmp_path):
    write_clip(tmp_path / "talk.wav", 31)
    (tmp_path / "talk.srt").write_text(SRT, "utf-8")
    (tmp_path / "talk.txt").write_text("plain")
    assert (read(tmp_path), read(tmp_path, for_training=True)) == ([(31, "plain")], [(31, "Grüß dich 42")])


def test_subtitles_that_are_ambiguous_or_too_long(tmp_path):
    write_clip(tmp_path / "talk.wav", 0.5)
    for name in ("talk.de.srt", "talk.en.srt"):
        (tmp_path / name).write_text(SRT, "utf-8")
    assert "talk.de.srt and talk.en.srt could each be" in read(tmp_path)[0]
    assert "talk.de.srt asks for audio up to 2 s" in read({"path": tmp_path, "language": "de"})[0]


def test_librispeech(tmp_path, capsys):
    for split, speaker in (("dev-clean", "84"), ("train-clean-100", "19")):
        chapter = tmp_path / split / speaker / "7"
        write_clip(chapter / f"{speaker}-7-0000.flac", 1)
        (chapter / f"{speaker}-7.trans.txt").write_text(f"{speaker}-7-0000 GO ON\n")
    assert (
        read({"path": tmp_path, "split": "all"})
        == read(tmp_path, for_training=True) * 2
        == [(1, "GO ON")] * 2
    )
    assert "without 1 in dev-clean" in capsys.readouterr().err
    [row] = rows_of({"path": tmp_path, "split": "train-clean-100"})
    assert row.cut.supervisions[0].speaker == "19"


@pytest.mark.parametrize(("start", "end", "is_read"), [(30, 33, True), (30, 40, False), (32, 33, False)])
def test_the_last_caption_of_a_long_recording_may_outlast_it(tmp_path, start, end, is_read):
    write_clip(tmp_path / "talk.wav", 31)
    (tmp_path / "talk.srt").write_text(f"1\n00:00:{start},000 --> 00:00:{end},000\nBye\n")
    [row] = read(tmp_path)
    assert row == (31, "Bye") if is_read else "asks for audio up to" in row
