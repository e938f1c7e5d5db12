"""Where a checkpoint's files come from: a folder, or the Hugging Face Hub."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from hwspec.errors import InvalidInputError


class Source:
    """A folder, or a Hub repository whose files are downloaded once and only when asked for.

    The first `fetch` pins the source to a folder or to one Hub commit. The pin survives pickling, so a copy on another
    node reads the same files.
    """

    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self._download_dir = download_dir
        self._is_folder = False
        self.commit: str | None = None
        self._snapshot: Path | None = None  # the commit's folder on this node

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_snapshot": None}

    def fetch(self, *files: str, optional: bool = True) -> Path:
        """The local folder, which holds those of `files` that the model has.

        Without a connection, an `optional` file that is not in the cache counts as one that the model lacks.
        """
        folder = Path(self.name).expanduser()
        if folder.is_dir() and not self.commit:
            self._is_folder = True
            return folder
        if self._is_folder:
            raise InvalidInputError(f"the folder {self.name!r} is missing here; every node needs it at that path")
        if folder.is_file():
            raise InvalidInputError(f"{self.name!r} is a file; give the folder with config.json and the weights")
        try:
            return self._download(files, optional)
        except hub_errors.GatedRepoError:
            cause = f"is gated: accept its licence at https://huggingface.co/{self.name}, then run `hf auth login`"
        except hub_errors.RevisionNotFoundError:
            cause = f"has no revision {self._revision!r}"
        except hub_errors.RepositoryNotFoundError:
            cause = "is neither a folder nor on the Hub: check the spelling, or run `hf auth login` if it is private"
        except hub_errors.HFValidationError:
            cause = "is neither a folder nor a Hub name of the form owner/model"
        except hub_errors.RemoteEntryNotFoundError:
            cause = f"has no {files[0]}"
        except (OSError, hub_errors.HTTPError) as error:
            reason = str(error).strip().partition("\n")[0]
            cause = f"is not a folder and could not be downloaded: check the spelling and the connection ({reason})"
        raise InvalidInputError(f"model {self.name!r} {cause}")

    def _download(self, files: tuple[str, ...], optional: bool) -> Path:
        if self.commit and self._snapshot is None:
            # An unpickled copy needs one download that succeeds to learn its folder, and only this file is sure to
            # exist.
            files = ("config.json", *files)
        for file in files:
            if self._snapshot and self._is_known_missing(file):
                continue
            # The first file pins the commit. Later ones then match it, and need no request once they are cached.
            revision = self.commit or self._revision
            try:
                path = huggingface_hub.hf_hub_download(self.name, file, revision=revision, cache_dir=self._download_dir)
            except hub_errors.EntryNotFoundError as error:
                unreachable = isinstance(error, hub_errors.LocalEntryNotFoundError) and not optional
                if unreachable or (self._snapshot is None and file == files[-1]):
                    raise
            else:
                self._snapshot = Path(path).parents[file.count("/")]
                self.commit = self._snapshot.name
        assert self._snapshot is not None
        return self._snapshot

    def _is_known_missing(self, file: str) -> bool:
        """The cache notes which files a commit lacks, but `hf_hub_download` would ask the Hub for each again."""
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, self._download_dir, self.commit)
        return cached is huggingface_hub._CACHED_NO_EXIST  # a documented result, despite its name


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InvalidInputError(f"{path} does not hold a JSON object")
    return content
