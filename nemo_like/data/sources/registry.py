"""The kinds of source, the user's own included, and which of them a path is."""

import copyreg
from collections.abc import Callable
from pathlib import Path

from lhotse import CutSet

from nemo_like.audio.codecs import find_codec
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.common_voice import CommonVoice
from nemo_like.data.sources.cut_sets import Cuts
from nemo_like.data.sources.hub import Hub
from nemo_like.data.sources.kaldi import Kaldi
from nemo_like.data.sources.lhotse_pairs import LhotsePairs
from nemo_like.data.sources.manifest import Manifest
from nemo_like.data.sources.media_files import MediaFiles
from nemo_like.data.sources.metadata import MetadataFolder
from nemo_like.data.sources.nemo_config import NemoConfig
from nemo_like.data.sources.parquet import Parquet
from nemo_like.data.sources.shar import Shar
from nemo_like.data.sources.spec import Data, parse_source
from nemo_like.data.sources.splits import require_split
from nemo_like.data.sources.tables import Table
from nemo_like.data.sources.tarred import Tarred
from nemo_like.registry import Class, Registry, import_plugins

# In the order in which they are tried.
SOURCES = Registry("kind of source", Source)
SOURCES |= {
    "hub": Hub,
    "nemo_config": NemoConfig,
    "shar": Shar,
    "tarred": Tarred,
    "kaldi": Kaldi,
    "lhotse": LhotsePairs,
    "common_voice": CommonVoice,
    "metadata": MetadataFolder,
    "parquet": Parquet,
    "table": Table,
    "manifest": Manifest,
    "media": MediaFiles,
}
_BUILT_IN = frozenset(SOURCES)


def _unfilled(name: str) -> Source:
    return object.__new__(SOURCES.find(name))


def register_source(name: str) -> Callable[[Class], Class]:
    """A class decorator. The class is asked about a path before ours are, and `kind` can be `name`."""

    def add(part: Class) -> Class:
        SOURCES.register(name)(part)
        # By name, since a worker cannot import a class from a plugin's file.
        copyreg.pickle(part, lambda source: (_unfilled, (name,), source.__getstate__()))
        return part

    return add


def _detect(path: Path) -> type[Source]:
    import_plugins()
    names = sorted(SOURCES, key=lambda name: name in _BUILT_IN)
    return next(SOURCES[name] for name in names if SOURCES[name].detects(path))


def open_source(
    data: Data, *, with_text: bool, for_training: bool = False, for_validation: bool = False
) -> Source:
    """Reads no more than it takes to tell the kind. The purpose chooses the split, if none is named."""
    spec = parse_source(data)
    if spec.codec is not None:
        find_codec(spec.codec)  # A wrong name fails once, rather than on every row.
    if isinstance(spec.path, CutSet):
        kind: type[Source] = Cuts
    elif spec.kind is not None:
        kind = SOURCES.find(spec.kind)
    elif spec.tars is not None:
        kind = Tarred
    elif spec.separator is not None and Path(spec.path).expanduser().is_file():
        kind = Table
    else:
        kind = _detect(Path(spec.path).expanduser())
    source = kind(spec, with_text=with_text, for_training=for_training, for_validation=for_validation)
    if spec.split is not None:
        require_split(spec.label, spec.split, source.splits())
    return source
