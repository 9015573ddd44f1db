import csv
import gzip
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.data.cuts import slots_of
from nemo_like.data.sources import open_source
from tests.data.corpora import CLIPS, EXPECTED, assert_reads_the_clips, read, rows_of, write_clip, write_clips


def table(header=("path", "text"), separator=",", rows=None, **options):
    file = io.StringIO()
    rows = [(f"{name}.wav", text) for name, _, text in CLIPS] if rows is None else rows
    csv.writer(file, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows])
    return file.getvalue()


def saved(folder, content, name="t.csv"):
    write_clips(folder)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


MESSY = {
    **{f"separator {separator!r}": table(separator=separator) for separator in ",;\t|:~ "},
    **{name: table().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")},
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "gzip": gzip.compress(table().encode()),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "declared": "sep=;\n" + table(separator=";"),
    "title": "Audio, text and more\nMade on 1.2.2026;;\n\n" + table(separator=";"),
    "title that is a column's name": "Audio\n" + table(),
    "empty rows": "\n,\n" + table().replace("\n", "\n,\n \n"),
    "case": table((" File_Name ", "TRANSCRIPTION")),
    "other names": table(("Audio", "Sentence")),
    "empty columns": "".join(f",{line},,\n" for line in table().splitlines()),
    "joined": table().replace("b.wav", "\ufeffpath,text\nb.wav"),
    "backslashes": table().replace("a.wav", ".\\a.wav"),
    "line in a cell": table().replace("dich, ", "dich,\n"),
    "bare quotes": "path\ttext\n" + "".join(f"{name}.wav\t{text}\n" for name, _, text in CLIPS),
    "no durations": table(("path", "text", "duration"), rows=[(f"{c[0]}.wav", c[2], "NaN") for c in CLIPS]),
    "stray zero": table(
        ("path", "text", "note"), rows=[(f"{c[0]}.wav", c[2], "\0" * (c[0] == "a")) for c in CLIPS]
    ),
    "common voice, saved again": table(
        ("path", "sentence", "client_id"),
        "\t",
        [(f"{c[0]}.wav", c[2].replace(", ", ",\n"), "x") for c in CLIPS],
    ),
    "no header": table().partition("\n")[2],
}


@pytest.mark.parametrize("name", MESSY)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, name, capsys):
    assert read(saved(tmp_path, MESSY[name])) == EXPECTED
    assert ("read as cp1252" in capsys.readouterr().err) == (name == "cp1252")


def test_excels_unicode_text(tmp_path):
    assert_reads_the_clips(saved(tmp_path, table(separator="\t").encode("utf-16"), "t.txt"), tmp_path)


@settings(max_examples=60)
@given(
    st.lists(st.text("ab é\"',;|\t\\", min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_whatever_a_csv_writer_writes_comes_back(texts, separator, quoting):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "t.csv")
        path.write_text(
            table(separator=separator, rows=[("a.wav", t) for t in texts], quoting=quoting), "utf-8"
        )
        records = open_source(path, with_text=True).records(0)
        assert [record.fields["text"] for record in records] == [text.strip() for text in texts]


def test_an_unclosed_quotation_mark_swallows_no_rows(tmp_path):
    path = saved(tmp_path, 'path\ttext\na.wav\t"So\nb.wav\tgoes\nc.wav\tit"\n')
    assert read(path) == [(1, '"So'), (1.5, "goes"), (0.5, 'it"')]


def test_a_named_encoding(tmp_path):
    path = saved(tmp_path, "path,text\na.wav,привет\n".encode("cp1251"))
    assert read({"path": path, "encoding": "cp1251"}) == [(1, "привет")]


def test_one_damaged_byte_garbles_no_other_row(tmp_path):
    path = saved(tmp_path, table().encode().replace(b"Nein", b"N\xffin"))
    with pytest.raises(InputError, match=r"UTF-8 but for some bytes, as in .*N\ufffdin.*--encoding utf-8"):
        read(path)
    first, second, third = read({"path": path, "encoding": "utf-8"})
    assert [first, third] == EXPECTED[::2] and "--encoding" in second


@pytest.mark.parametrize(
    ("content", "span"),
    [
        ("path;text;duration\nb.wav;x;1,125", (0, 1.125)),
        ('path,text,Duration (s)\nb.wav,x,"1,125"', (0, 1.125)),
        ("path\ttext\toffset\tduration\nb.wav\tx\t1,125\t0,25", (1.125, 0.25)),
        ("path,text,Start,End\nb.wav,x,0.25,1", (0.25, 0.75)),
        ("path,text,start,end\nb.wav,x,00:00:00.5,0:00:01", (0.5, 0.5)),
        ("path,text,offset\nb.wav,x,0.5", (0.5, 1)),
    ],
)
def test_times(tmp_path, content, span):
    [row] = rows_of(saved(tmp_path, content))
    assert (row.cut.start, row.cut.duration) == span


def test_bad_rows_are_named_by_their_line(tmp_path):
    path = saved(tmp_path, 'path,offset,text\n\na.wav,0,so, there\nb.wav,"1,000",x\nc.wav,,\n')
    extra, ambiguous, blank = rows_of(path)
    assert extra.where == f"{path} row 3" and "has 4 cells" in extra.problem
    assert "offset is '1,000'" in ambiguous.problem
    assert blank.cut.supervisions[0].text is None


@pytest.mark.parametrize(
    ("content", "columns", "reason"),
    [
        (
            "path,text,Sentence\na.wav,x,y",
            {},
            "text and Sentence could each be the text.*--columns text=Sentence",
        ),
        ("path,audio,text\na.wav,b.wav,y", {}, "could each be the audio"),
        ("path,text,text\na.wav,x,y", {}, "two columns are named text"),
        ("Datei;Satz\na.wav;x", {}, "no column of audio among: Datei, Satz.*--columns audio="),
        ("path;Satz\na.wav;x", {}, "no column of text among: path, Satz"),
        ("path;Satz\na.wav;x", {"text": "Sats"}, "no column Sats.*Did you mean Satz"),
        ("a|One.|one\nb|Two.|two", {}, "2 and 3 could each be the text"),
        ("path,text\n", {}, "has no rows"),
        ("", {}, "has no rows"),
        ("x" * 16_000_001, {}, "characters long"),
    ],
    ids=range(10),
)
def test_an_ambiguous_or_empty_table_is_refused(tmp_path, content, columns, reason):
    with pytest.raises(InputError, match=reason):
        read({"path": saved(tmp_path, content), "columns": columns}, for_training=True)


def test_mapped_columns_outrank_usual_ones(tmp_path):
    path = saved(tmp_path, "Datei;text;Satz;Wer;Sprache\na.wav;no;yes;Ann;de")
    columns = {"audio": "datei", "text": "Satz", "speaker": "Wer", "language": "Sprache"}
    [row] = rows_of({"path": path, "columns": columns})
    [said] = row.cut.supervisions
    assert (said.text, said.speaker, slots_of(row.cut)["source_lang"]) == ("yes", "Ann", "de")
    assert row.fields["original_text"] == "no"


def test_a_folder_with_metadata(tmp_path):
    saved(tmp_path / "set", table(("file_name", "transcription")), "metadata.csv")
    assert_reads_the_clips(tmp_path / "set", tmp_path)


def test_ljspeech(tmp_path):
    write_clip(tmp_path / "wavs" / "LJ1.wav", 1)
    (tmp_path / "metadata.csv").write_text('LJ1|"In 1, he|"In one, he\n')
    assert read({"path": tmp_path, "columns": {"text": 3}}) == [(1, '"In one, he')]


def test_folders_of_splits_with_metadata(tmp_path):
    saved(tmp_path / "train", table(), "metadata.csv")
    saved(tmp_path / "test", '{"file_name": "c.wav", "sentence": "x"}', "metadata.jsonl")
    source = open_source(tmp_path, with_text=True)
    assert (source.splits(), source.split) == (["test", "train"], "test")
    assert read(tmp_path, for_training=True) == read({"path": tmp_path, "split": "train"}) == EXPECTED
    assert read(tmp_path) == [(0.5, "x")]
    with pytest.raises(InputError, match=r"no split dev.*test, train"):
        read({"path": tmp_path, "split": "dev"})


def test_a_common_voice_release_trains_on_nothing_that_is_held_out(tmp_path):
    clips = [
        ("ann", '"One."'),
        ("ann", "Two."),
        ("bob", "two"),
        ("bob", "Four."),
        ("cy", "Five."),
        ("di", "Six."),
    ]
    lines = [f"{who}\t{index}.wav\t{text}\t2\ttw\n" for index, (who, text) in enumerate(clips)]
    release = tmp_path / "corpus" / "tw"
    for index in range(len(clips)):
        write_clip(release / "clips" / f"{index}.wav", 0.5)
    for name, kept in {"validated": range(6), "train": [5], "dev": [2], "test": [4]}.items():
        header = "client_id\tpath\tsentence\tup_votes\tlocale\n"
        (release / f"{name}.tsv").write_text(header + "".join(lines[index] for index in kept))
    rows = rows_of(tmp_path / "corpus", for_training=True)
    assert [(row.fields["text"], row.cut.supervisions[0].speaker) for row in rows] == [
        clips[0][::-1],
        clips[5][::-1],
    ]
    assert slots_of(rows[0].cut)["source_lang"] == "tw"
    assert read(release) == read(release / "test.tsv") == [(0.5, "Five.")]
    [record] = open_source(release, with_text=True, for_validation=True).records(0)
    assert record.fields["text"] == "two"


@pytest.mark.parametrize(
    "names", ["Start (s),End (s)", "start_seconds,end_seconds", "begin_time,end_time", "start_sec,end_sec"]
)
def test_usual_names_of_times(tmp_path, names):
    [row] = rows_of(saved(tmp_path, f"path,{names},text\nb.wav,0.5,1.25,x\n"))
    assert (row.cut.start, row.cut.duration) == (0.5, 0.75)
    assert row.portable == {"audio_filepath": row.audio_path, "offset": 0.5, "duration": 0.75, "text": "x"}


def test_times_that_are_not_used_get_a_notice(tmp_path, capsys):
    assert read(saved(tmp_path, "path,start_frame,end_frame,text\nb.wav,500,900,x\n")) == [(1.5, "x")]
    assert "the column start_frame is not used" in capsys.readouterr().err
    assert read(saved(tmp_path, "b.wav,0.5,0.9,x\n")) == [(1.5, "x")]
    assert "each row is its whole file" in capsys.readouterr().err


def test_a_row_is_not_taken_for_a_header_or_for_the_rest_of_a_cell(tmp_path):
    assert read(saved(tmp_path, "a.wav|Open\nb.wav|File.\nc.wav|Save\n")) == [
        (1, "Open"),
        (1.5, "File."),
        (0.5, "Save"),
    ]
    for content in ('a|"Come in,\nb|my friend."\n', 'path\ttext\na\t"Come in,\nb\tmy friend."\n'):
        assert read(saved(tmp_path, content)) == [(1, '"Come in,'), (1.5, 'my friend."')]


def test_text_beside_the_audio_outranks_metadata(tmp_path, capsys):
    saved(tmp_path, "file_name,microphone\na.wav,left\n", "metadata.csv")
    for name, _, text in CLIPS:
        (tmp_path / f"{name}.txt").write_text(text, "utf-8")
    assert read(tmp_path, for_training=True) == EXPECTED
    assert "metadata.csv, give that file" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metadata.csv", "validated.tsv"])
def test_one_subfolders_table_does_not_hide_the_audio_of_the_others(tmp_path, name, capsys):
    saved(tmp_path / "train", table(), name)
    write_clip(tmp_path / "test" / "d.wav", 2)
    assert [seconds for seconds, _ in read({"path": tmp_path, "split": "all"})] == [2, 1, 1.5, 0.5]
    assert f"{name} has the text, give that file" in capsys.readouterr().err


def test_audio_that_metadata_leaves_out_gets_a_notice(tmp_path, capsys):
    saved(tmp_path, "file_name,text\na.wav,x\n", "metadata.csv")
    assert read(tmp_path) == [(1, "x")]
    assert "lists only 1 of the 3 audio files" in capsys.readouterr().err
