"""A source that can only be read from the start of a shard."""

from nemo_like.data.sources import Source, register_source
from tests.helpers import sound, write_wav


@register_source("test_sequential")
class SequentialSource(Source):
    """Four shards of ten rows, whose text is the shard's and the row's number."""

    is_sequential, num_shards = True, 4

    @classmethod
    def detects(cls, path):
        return path.suffix == ".sequential"

    def rows(self, shard):
        for number in range(10):
            audio = b"torn" if (shard, number) == (1, 1) else self.path.read_bytes()
            yield {"audio": audio, "text": f"{shard}{number}", "lang": "en"}


def write_sequential(folder):
    return write_wav(folder / "clip.wav", sound(0.5)).rename(folder / "a.sequential")
