"""The Hugging Face Hub: finds a model in its cache, downloads just the files that we read, and uploads."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nemo_like.errors import InputError, first_line
from nemo_like.files import read_json
from nemo_like.formats import hf, native, peft
from nemo_like.formats.families import read_config
from nemo_like.formats.hf import ADAPTER_FILE, CONFIG_FILE, GENERATION_FILE, files_in, split_revision
from nemo_like.logging import notice, warn

# A network that drops what is sent would otherwise keep us from the cache for minutes.
_TIMEOUT_SECONDS = 10
# HTTP statuses for which the repository may exist: the token may only write to it, or its name is taken.
_MAY_EXIST = (403, 409)


def fetch(name: str) -> Path:
    """A Hub model's folder, or its archive. One that is whole in the cache is used with no network call."""
    folder = _snapshot(name)
    available = files_in(folder)
    archive = None if native.DESCRIPTION_FILE in available else _archive(available)
    return folder / archive if archive else folder


def fetch_file(repo_id: str, file: str) -> Path:
    """One small file of a model, which is the same in all its commits, without the weights."""
    from huggingface_hub import hf_hub_download

    for snapshot in snapshots(repo_id):
        if (snapshot / file).is_file():
            return snapshot / file
    try:
        return Path(hf_hub_download(repo_id, file, etag_timeout=_TIMEOUT_SECONDS))
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise InputError(
            f"it needs the {file} of {repo_id}, which the Hub did not supply ({first_line(error)}). "
            "Load it once with a connection."
        ) from error


def _snapshot(name: str) -> Path:
    for snapshot in named_snapshots(name):
        if not _missing_files(snapshot):
            return snapshot
    try:
        return _download(name)
    except InputError:
        raise
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        if (cached := _best_offline(name)) is not None:
            return cached
        state = "is only partly in the cache" if named_snapshots(name) else "is not a folder here"
        raise InputError(
            f"{name} {state}, and the Hub did not supply it ({first_line(error)}). "
            "Check the name and the connection; a private model needs `hf auth login`."
        ) from error


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, model_info
    from huggingface_hub.errors import EntryNotFoundError

    repo_id, revision = split_revision(name)
    listing = model_info(repo_id, revision=revision, timeout=_TIMEOUT_SECONDS).siblings
    available = {file.rfilename for file in listing or ()}
    candidates = (native.DESCRIPTION_FILE, _archive(available), CONFIG_FILE, ADAPTER_FILE)
    if not (markers := [file for file in candidates if file is not None and file in available]):
        raise InputError(f"{name} on the Hub has no config.json or .nemo file. Give a speech-to-text model.")
    notice(f"Downloading {name} from the Hugging Face Hub.")
    folder = Path(hf_hub_download(repo_id, markers[0], revision=revision)).parent
    for file in _needed_files(available, folder):
        # The folder is named after its commit, so all the files come from the same one.
        if file in available:
            hf_hub_download(repo_id, file, revision=folder.name)
        elif file == GENERATION_FILE:
            with suppress(EntryNotFoundError):  # Only so that the cache notes its absence.
                hf_hub_download(repo_id, file, revision=folder.name)
    return folder


def _best_offline(name: str) -> Path | None:
    """The most usable snapshot in the cache. If `name` has a revision, no other will do."""
    named = named_snapshots(name)
    for snapshot in named if split_revision(name)[1] else [*named, *snapshots(name)]:
        missing = _missing_files(snapshot)
        # Its tokenizer may have come with another commit, or come with an adapter.
        tokenizer = hf.tokenizer_files(files_in(snapshot))
        if missing - {GENERATION_FILE, *tokenizer} or (missing and not (snapshot / CONFIG_FILE).exists()):
            continue
        if snapshot not in named:
            warn(f"the Hub did not supply {name}, so its cached commit {snapshot.name[:7]} is used.")
        if GENERATION_FILE in missing:
            warn(f"the cached {name} has no {GENERATION_FILE}, so any language saved in that is not known.")
        return snapshot
    return None


def _missing_files(snapshot: Path) -> set[str]:
    available = files_in(snapshot)
    missing = set(_needed_files(available, snapshot)) - available
    # Where the client notes the files that it asked for and the commit lacks. Older models have no such file.
    if (snapshot.parents[1] / ".no_exist" / snapshot.name / GENERATION_FILE).exists():
        missing.discard(GENERATION_FILE)
    return missing


def _needed_files(available: Collection[str], folder: Path) -> Iterator[str]:
    """The files to download, in order. One that lists others is read from `folder` after it is yielded."""
    if native.DESCRIPTION_FILE in available:
        yield native.DESCRIPTION_FILE
        yield from native.other_files(read_json(folder / native.DESCRIPTION_FILE))
        return
    if archive := _archive(available):
        yield archive
        return
    # A repository may hold a merged model too, which needs no base.
    if ADAPTER_FILE in available and hf.weights_entry(available) is None:
        yield from peft.needed_files(available, folder)
        return
    yield CONFIG_FILE
    if CONFIG_FILE not in available:
        return
    # Refuses another kind of model before its weights are downloaded.
    read_config(folder / CONFIG_FILE)
    yield GENERATION_FILE
    yield from (name for name in hf.FEATURE_FILES if name in available)
    yield from hf.tokenizer_files(available)
    entry = hf.weights_entry(available)
    yield entry or native.WEIGHTS_FILE
    if entry is not None:
        yield from hf.weight_files(folder / entry)


def _archive(available: Collection[str]) -> str | None:
    """The .nemo file, if any. It is preferred to the same model for transformers, which has no aligner."""
    return min((name for name in available if name.endswith(".nemo") and "/" not in name), default=None)


# The cache


def cache_folders(name: str) -> list[Path]:
    """The repository's folders. The Hub ignores letter case, but the cache keeps each spelling apart."""
    from huggingface_hub import constants

    own = f"models--{split_revision(name)[0].replace('/', '--')}"
    folders = (path for path in Path(constants.HF_HUB_CACHE).glob("*") if path.name.lower() == own.lower())
    return sorted(folders, key=lambda path: path.name != own)


def snapshots(name: str) -> list[Path]:
    """Every commit of the repository that the cache has files of, the last downloaded first."""
    found = (path for folder in cache_folders(name) for path in folder.glob("snapshots/*/"))
    return sorted(found, key=lambda path: path.stat().st_mtime, reverse=True)


def named_snapshots(name: str) -> list[Path]:
    """The cached commits that are known to be of the revision in `name`, or else of the main branch."""
    revision = split_revision(name)[1] or "main"
    refs = (folder / "refs" / revision for folder in cache_folders(name))
    commits = [ref.read_text().strip() for ref in refs if ref.is_file()]
    if not commits and re.fullmatch("[0-9a-f]{7,40}", revision):
        commits = [revision]
    return [path for commit in commits for path in snapshots(name) if path.name.startswith(commit)]


# Uploading


def require_repository_name(repo: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except ValueError:
        raise InputError(f"{repo!r} cannot name a Hub repository. Give one such as you/my-model.") from None


def open_repository(repo: str, *, public: bool) -> str:
    """Makes the repository if it is new, and returns its id.

    This shows that the upload is allowed before the long work of an export.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    api = HfApi()
    try:
        try:
            return api.create_repo(repo, private=not public).repo_id
        except HfHubHTTPError as error:
            if error.response is None or error.response.status_code not in _MAY_EXIST:
                raise
        repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
        is_private = api.repo_info(repo).private
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise InputError(
            f"The Hub did not open {repo} ({first_line(error)}). "
            "Check the name and the connection, and run `hf auth login` with a token that can write."
        ) from error
    if not public and not is_private:
        raise InputError(
            f"{repo} exists and is public. Add --public to upload to it, or choose another name."
        )
    if public and is_private:
        notice(f"{repo} exists and is private, and stays so. Change that in its settings on the Hub.")
    return repo


def upload(repo: str, files: Mapping[str, Path | bytes], out: Path) -> None:
    """Uploads `files` in one commit. `out` is where they lie, for the message if that fails."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi()
    try:
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repo, additions, commit_message="Export from nemo_like")
    except Exception as error:
        raise InputError(
            f"{out} is whole, but its upload failed ({first_line(error)}). "
            f"To try again: {shlex.join(['hf', 'upload', repo, str(out)])}"
        ) from error
    notice(f"Uploaded to {api.endpoint}/{repo}")
