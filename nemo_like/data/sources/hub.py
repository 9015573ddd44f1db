"""A data set on the Hugging Face Hub, streamed: hf://owner/name, or hf://owner/name@revision."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_like.data.codec_rows import has_tokens
from nemo_like.data.cuts import Row
from nemo_like.data.sources.arrow_rows import ROWS_AT_ONCE, arrow_records, hub_package
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.splits import purpose_of, row_split, split_column
from nemo_like.data.sources.texts import notice_once
from nemo_like.errors import InputError, first_line

# A Path keeps only one of the two slashes.
_ID = re.compile(
    r"hf://?(?:datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(?::(?P<split>[\w.-]+))?/?"
)


class Hub(Source):
    is_sequential = True

    @classmethod
    def detects(cls, path: Path) -> bool:
        return path.parts[:1] == ("hf:",)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The client raises its own errors, Arrow's and its HTTP library's.
            raise InputError(
                f"{self._name} did not load from the Hub ({first_line(error).rstrip('.')}). Check the name "
                "and the connection; a private or gated set needs `hf auth login`."
            ) from error

    def prepare(self) -> None:
        if (match := _ID.fullmatch(str(self.spec.path))) is None:
            raise InputError(
                f"{self.spec.path} is no data set's id. Write hf://owner/name, and choose a part of it with "
                "--subset and --split (subset and split in a source's settings)."
            )
        self._id, self._name = match["id"], f"hf://{match['id']}"
        datasets = hub_package("datasets", self._name)
        with self._explained():
            # Pinned, so that every process and every later run reads the same rows.
            api = hub_package("huggingface_hub", self._name).HfApi(endpoint=datasets.config.HF_ENDPOINT)
            self._commit = api.dataset_info(self._id, revision=match["revision"]).sha
            location = f"hf://datasets/{self._id}"
            try:
                builder = datasets.load_dataset_builder(location, self.spec.subset, revision=self._commit)
            except ValueError as error:
                if not re.search("Config name is missing|BuilderConfig", str(error)):
                    raise
                names = datasets.get_dataset_config_names(location, revision=self._commit)
                raise InputError(
                    f"{self._name} has the subsets: {', '.join(names)}. "
                    "Choose one with --subset (subset in a source's settings)."
                ) from None
            builder.config.decode_num_threads = 0  # Or it would decode the audio, which is our job.
            parts = builder.as_streaming_dataset()
        self._splits = [str(split) for split in parts]
        self._shards = []
        for split in self.chosen_splits(match["split"]):
            stream = parts[split]
            # With its features, the client would put audio through torchcodec, which needs a system FFmpeg.
            stream.info.features = None
            self._shards += [(split, stream, index) for index in range(stream.num_shards)]
        self.num_shards = len(self._shards)
        self._is_chosen = (self.spec.split or match["split"]) is not None

    def splits(self) -> list[str]:
        return self._splits

    def files(self) -> list[Any]:
        return []

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self._id, self._commit]

    def _batches(self, shard: int) -> Iterator[Any]:
        _, stream, index = self._shards[shard]
        with self._explained():
            # `iter`, unlike a plain loop, does not split the shard among loader workers again.
            batches = stream.shard(stream.num_shards, index).iter(ROWS_AT_ONCE)
            yield from map(hub_package("pyarrow", self._name).table, batches)

    def records(self, shard: int) -> Iterator[Row]:
        name = f"{self._name} {self._shards[shard][0]}" + (f" shard {shard}" if self.num_shards > 1 else "")
        for row in arrow_records(self, self._batches(shard), name):
            # A set that was uploaded whole is all "train" to the Hub, and a column may say otherwise.
            own = row_split(row.fields, split_column(row.fields))
            if self.for_training and not self._is_chosen and purpose_of(own) not in (None, "training"):
                notice_once(f"{self._name}: leaving out the rows whose own split is {own}.")
            else:
                yield row

    def locate(self, record: Row) -> Row:
        audio, path = record.payload, str(record.fields.get("audio_filepath"))
        if audio is None and has_tokens(record.fields):
            return Row(record.where, record.fields)
        if audio is None:
            # Only its own files: what a remote row says must not open a local file or another host.
            own = re.escape(f"hf://datasets/{self._id}@{self._commit}/")
            if not re.fullmatch(rf"(zip://[^:]+::)?{own}[^:]+", path):
                raise InputError(
                    f"its audio, {path[:200]}, is not in the data set. Use one that holds its audio.",
                    kind="missing_audio",
                )
            opener = hub_package("datasets.utils.file_utils", self._name).xopen
            with self._explained(), opener(path, "rb") as file:
                audio = file.read()
        return self.with_audio(record.where, record.fields, audio)
