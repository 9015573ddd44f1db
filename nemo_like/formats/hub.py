"""Finds a Hugging Face Hub model in the local cache, or downloads just the files that we read."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from nemo_like.errors import InputError, first_line
from nemo_like.files import read_json
from nemo_like.formats import native, transformers_import
from nemo_like.progress import notice


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, flags=re.ASCII) is not None


def _needed_files(available: Collection[str], folder: Path) -> Iterator[str]:
    """Names in order. A file that lists others is read from `folder` only after it has been yielded."""
    if native.DESCRIPTION_FILE in available:
        yield native.DESCRIPTION_FILE
        yield from read_json(folder / native.DESCRIPTION_FILE)["tokenizer"]["files"]
        yield native.WEIGHTS_FILE
        return
    yield transformers_import.CONFIG_FILE
    # Refuses another kind of model before its weights are downloaded.
    transformers_import.read_config(folder / transformers_import.CONFIG_FILE)
    yield transformers_import.GENERATION_FILE
    yield from transformers_import.tokenizer_files(available)
    entry = transformers_import.weights_entry(available)
    yield entry or native.WEIGHTS_FILE
    if entry is not None:
        yield from transformers_import.weight_files(folder / entry)


def _cached_folder(repo_id: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for marker in (native.DESCRIPTION_FILE, transformers_import.CONFIG_FILE):
        if isinstance(path := try_to_load_from_cache(repo_id, marker), str):
            return Path(path).parent
    return None


def _download(repo_id: str) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    available = list_repo_files(repo_id)
    markers = [
        name for name in (native.DESCRIPTION_FILE, transformers_import.CONFIG_FILE) if name in available
    ]
    if not markers:
        raise InputError(f"{repo_id} on the Hub has no config.json. Give a Whisper model for transformers.")
    notice(f"Downloading {repo_id} from the Hugging Face Hub.")
    folder = Path(hf_hub_download(repo_id, markers[0])).parent
    for name in _needed_files(available, folder):
        if name in available:
            # The folder is named after its commit, so all the files come from the same one.
            hf_hub_download(repo_id, name, revision=folder.name)
    return folder


def fetch(repo_id: str) -> Path:
    """A cached model is used as it is, with no network call."""
    cached, missing = _cached_folder(repo_id), None
    if cached is not None:
        available = {path.name for path in cached.iterdir()}
        missing = {name for name in _needed_files(available, cached) if name not in available}
        if not missing:
            return cached
    try:
        return _download(repo_id)
    except InputError:
        raise
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        if cached is not None and missing == {transformers_import.GENERATION_FILE}:
            return cached  # Older models have no such file.
        raise InputError(
            f"{repo_id} is not a folder here, and the Hub did not supply it ({first_line(error)}). "
            "Check the name and the connection; a private model needs `hf auth login`."
        ) from error
