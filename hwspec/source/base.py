"""Where a checkpoint's files come from: a folder, or the Hugging Face Hub."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from hwspec.errors import InvalidInputError
from hwspec.source.hints import instead_of_address, is_web_address, why_no_config

# Output changes without any of these. Other files have stand-ins, so other tools may rightly leave them undownloaded.
_DECISIVE = (
    "generation_config.json",
    "adapter_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
# What this process has learnt from the Hub. It is shared, since a model and its tokenizer each have their own Source.
_filling: set[Path] = set()  # the snapshots that it has downloaded to, which a failure would leave half filled
_absent: set[Path] = set()  # the files that got a 404; the cache does not note one from a mirror

logger = logging.getLogger(__name__)


class Source:
    """A folder, or a Hub repository whose files are downloaded once and only when asked for.

    The first `fetch` pins the source to a folder or to one Hub commit. The pin survives pickling, so a copy on another
    node reads the same files.
    """

    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self._download_dir = download_dir
        self.base: Source | None = None  # of an adapter, once `adapter_base` has found it
        self._is_folder = False
        self.commit: str | None = None
        self._snapshot: Path | None = None  # the commit's folder on this node
        self._fetched: set[Path] = set()
        self._pinning_file = "config.json"  # one that the commit is known to have
        self._hub_is_down: bool | None = None  # None until it matters
        self.chosen: tuple[Source, str] | None = None  # for a model in one file: the place that has it, and its name

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_snapshot": None, "_fetched": set(), "_hub_is_down": None}

    def fetch(self, *files: str, optional: bool = True) -> Path:
        """The local folder, which holds those of `files` that the model has. A download that fails is refused.

        Only a 404 means that the model lacks a file. The one exception lets a cache work while the whole Hub is out of
        reach: an `optional` file that is not in it then counts as absent, unless the cache shows that it exists.
        """
        folder = Path(self.name).expanduser()
        if folder.is_dir() and not self.commit:
            self._is_folder = True
            if broken := [file for file in files if (folder / file).is_symlink() and not (folder / file).exists()]:
                raise InvalidInputError(f"{folder / broken[0]} is a link to a missing file; download it again")
            return folder
        if self._is_folder:
            raise InvalidInputError(f"the folder {self.name!r} is missing here; every node needs it at that path")
        if folder.is_file():
            raise InvalidInputError(
                f"{self.name!r} is a file; give the folder with config.json and the weights, or a GGUF file"
            )
        snapshot = self._snapshot or self._pin(files)
        for file in files:
            if snapshot / file not in self._fetched and not self._counts_as_absent(snapshot, file, optional):
                self._download(file)
        return snapshot

    def at(self, name: str) -> Source:
        """Another folder or repository, with this one's revision and cache."""
        return Source(name, self._revision, self._download_dir)

    def list_files(self) -> list[str]:
        """All files, by their paths inside. While the Hub gives no list, those in the cache stand in for it."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return files_in(folder)
        try:  # `list_repo_files` would retry for some 20 seconds while the Hub is out of reach.
            timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
            info = huggingface_hub.model_info(self.name, revision=self.commit or self._revision, timeout=timeout)
        except Exception as error:  # as in `_download`
            if cached := self._cached_files():
                return cached
            raise InvalidInputError(f"model {self.name!r} {self._cause('its list of files', error)}") from None
        return [file.rfilename for file in info.siblings or ()] or self._cached_files()

    def _cached_files(self) -> list[str]:
        with suppress(OSError, ValueError):
            snapshot = huggingface_hub.snapshot_download(
                self.name,
                revision=self.commit or self._revision,
                cache_dir=self._download_dir,
                local_files_only=True,
                ignore_patterns="*",  # so that it does not ask for a whole snapshot
            )
            return files_in(Path(str(snapshot)))
        return []

    def _pin(self, files: tuple[str, ...]) -> Path:
        """Learn the commit and its folder from one file. A cached one is best, since it needs no connection."""
        candidates = (self._pinning_file, *files) if self.commit else (*files, self._pinning_file)
        for file in sorted(dict.fromkeys(candidates), key=lambda file: not isinstance(self._in_cache(file), str)):
            self._download(file)
            if self._snapshot:
                self._pinning_file = file
                return self._snapshot
        raise InvalidInputError(f"model {self.name!r} has no {(*files, self._pinning_file)[0]}")

    def _download(self, file: str) -> None:
        """Bring `file` into the cache, unless the Hub says that it is absent."""
        cached, revision = self._in_cache(file), self.commit or self._revision
        try:
            path = huggingface_hub.hf_hub_download(self.name, file, revision=revision, cache_dir=self._download_dir)
        except Exception as error:  # each way of downloading has errors of its own
            is_absent = _says_absent(error)
            if self._snapshot:
                _note_outcome(self._snapshot, file, is_absent)
            if is_absent:
                return
            raise InvalidInputError(f"model {self.name!r} {self._cause(file, error)}") from None
        self._snapshot = Path(path).parents[file.count("/")]
        self.commit = self._snapshot.name
        self._fetched.add(Path(path))
        if path != cached:
            _filling.add(self._snapshot)

    def _counts_as_absent(self, snapshot: Path, file: str, optional: bool) -> bool:
        if (snapshot / file).is_file() or (snapshot / file).is_symlink():
            return False
        noted_absent = self._in_cache(file) is huggingface_hub._CACHED_NO_EXIST  # a documented result, despite its name
        if noted_absent or snapshot / file in _absent:
            return True
        listing = self._listing()
        if listing is not None and file not in listing:
            return True
        if not optional or (listing is not None and file in _DECISIVE) or _failure_note(snapshot, file).exists():
            return False
        return snapshot not in _filling and self._is_hub_down()

    def _in_cache(self, file: str) -> object:
        """The file's path, a mark that the commit lacks it, or None."""
        with suppress(hub_errors.HFValidationError):  # downloading reports a bad name
            revision = self.commit or self._revision
            return huggingface_hub.try_to_load_from_cache(self.name, file, self._download_dir, revision)
        return None

    def _listing(self) -> set[str] | None:
        """All files of the commit, if `hf download` or transformers left their list in the cache."""
        try:
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=self.commit, cache_dir=self._download_dir)
        except hub_errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}

    def _is_hub_down(self) -> bool:
        """Ask once for a file that surely exists. A download would retry for some 20 seconds on each absent file."""
        if self._hub_is_down is None:
            url = huggingface_hub.hf_hub_url(self.name, self._pinning_file, revision=self.commit)
            try:
                huggingface_hub.get_hf_file_metadata(url)
                self._hub_is_down = False
            except hub_errors.OfflineModeIsEnabled:
                self._hub_is_down = True
            except (OSError, hub_errors.HTTPError) as error:
                self._hub_is_down = True
                logger.warning("The Hub does not serve %r (%s), so only the cache is read.", self.name, _reason(error))
        return self._hub_is_down

    def _cause(self, file: str, error: Exception) -> str:
        if is_web_address(self.name):
            return f"is a web address; {instead_of_address(self.name)}"
        if isinstance(error, hub_errors.GatedRepoError):
            return f"is gated: accept its licence at https://huggingface.co/{self.name}, then run `hf auth login`"
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"has no revision {self._revision!r}"
        if isinstance(error, hub_errors.RepositoryNotFoundError):
            return "is neither a folder nor on the Hub: check the spelling, or run `hf auth login` if it is private"
        if isinstance(error, hub_errors.HFValidationError):
            return "is neither a folder nor a Hub name of the form owner/model"
        if self._snapshot:
            return f"could not be downloaded: {file} failed ({_reason(error)}); check the connection and try again"
        return (
            "is not a folder and could not be downloaded: check the spelling and the connection "
            f"({file}: {_reason(error)})"
        )


def files_in(folder: Path) -> list[str]:
    """Those in the folder and one level below, which is as deep as repositories keep their weights."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _says_absent(error: Exception) -> bool:
    """Whether the Hub answered 404 when asked about the file. A mirror's plain 404 comes wrapped in another error."""
    answer = _unwrapped(error)
    if isinstance(answer, hub_errors.RepositoryNotFoundError | hub_errors.RevisionNotFoundError):
        return False
    if not isinstance(answer, hub_errors.HfHubHTTPError) or answer.response.request.method == "GET":
        return False  # The GET comes only after the Hub has said that the file exists.
    return isinstance(answer, hub_errors.RemoteEntryNotFoundError) or answer.response.status_code == 404


def _unwrapped(error: Exception) -> BaseException:
    return (error.__cause__ or error) if isinstance(error, hub_errors.LocalEntryNotFoundError) else error


def _reason(error: Exception) -> str:
    cause = _unwrapped(error)
    if isinstance(cause, hub_errors.HfHubHTTPError):
        return f"HTTP {cause.response.status_code}"
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def _note_outcome(snapshot: Path, file: str, is_absent: bool) -> None:
    """Without a note of a failure, a later start with no connection would take the half-filled cache for whole."""
    note = _failure_note(snapshot, file)
    with suppress(OSError):  # the cache may be read-only, or the disk full
        if is_absent:
            _absent.add(snapshot / file)
            note.unlink(missing_ok=True)
        elif snapshot in _filling:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def _failure_note(snapshot: Path, file: str) -> Path:
    """It lies beside `snapshots` in the repository's cache. The name is flattened, since an index may list any path."""
    return snapshot.parents[1] / ".hwspec_failed" / snapshot.name / file.replace("/", "--")


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        lacks_config = isinstance(error, FileNotFoundError) and path.name == "config.json"
        cause = why_no_config(path.parent) if lacks_config else error
        raise InvalidInputError(f"cannot read {path}: {cause}") from None
    if not isinstance(content, dict):
        raise InvalidInputError(f"{path} does not hold a JSON object")
    return content
