"""Reads data sets, in whatever layout they come, as rows of Lhotse cuts.

A kind of source is a subclass of `Source` (base.py), and a line in the table below.
"""

from nemo_like.data.sources.base import Data, Source, SourceSpec, parse_source
from nemo_like.data.sources.common_voice import CommonVoice
from nemo_like.data.sources.folder import MediaFiles, MetadataFolder
from nemo_like.data.sources.hf import Hub, Parquet
from nemo_like.data.sources.kaldi import Kaldi
from nemo_like.data.sources.lhotse import LhotsePairs, Shar
from nemo_like.data.sources.manifest import Manifest
from nemo_like.data.sources.nemo_config import NemoConfig
from nemo_like.data.sources.reading import (
    SOURCES,
    all_records,
    iter_rows,
    open_source,
    read_media,
    read_rows,
    register_source,
)
from nemo_like.data.sources.table import Table
from nemo_like.data.sources.tarred import Tarred

__all__ = [
    "Data",
    "Source",
    "SourceSpec",
    "all_records",
    "iter_rows",
    "open_source",
    "parse_source",
    "read_media",
    "read_rows",
    "register_source",
]

# In the order in which they are asked about a path.
SOURCES.update(
    hub=Hub,
    nemo_config=NemoConfig,
    shar=Shar,
    tarred=Tarred,
    kaldi=Kaldi,
    lhotse=LhotsePairs,
    common_voice=CommonVoice,
    metadata=MetadataFolder,
    parquet=Parquet,
    table=Table,
    manifest=Manifest,
    media=MediaFiles,
)
