"""Uploads an export to the Hugging Face Hub, in one commit."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from nemo_like.errors import InputError, first_line
from nemo_like.logging import notice

# The repository exists, or the token may write to it but not make one.
_MAY_EXIST = (403, 409)


def require_repository_name(repo: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except ValueError:
        raise InputError(f"{repo!r} cannot name a Hub repository. Give one such as you/my-model.") from None


def open_repository(repo: str, *, public: bool) -> str:
    """Makes it if it is new, which shows before the long work that the upload is allowed. Returns its id."""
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
