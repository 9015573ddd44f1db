import os

import soundfile

from nemo_like.data.index import RowIndex
from tests.helpers import RATE, make_rows, write_rows, write_wav


def test_an_index_sees_any_file_that_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_like.data.index.MAX_ROWS_IN_MEMORY", 0)
    manifest = write_rows(tmp_path / "train.jsonl", make_rows(tmp_path, 5))

    def durations():
        return RowIndex.open("data.train", manifest, None).column("duration").tolist()

    before, status = durations(), (tmp_path / "3.wav").stat()
    # Of the same size, and with the same date, as `cp -p` may leave it.
    write_wav(tmp_path / "3.wav", soundfile.read(tmp_path / "3.wav")[0], RATE // 2)
    os.utime(tmp_path / "3.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert durations() == [*before[:3], 2 * before[3], before[4]]
