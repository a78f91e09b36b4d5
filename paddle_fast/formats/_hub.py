"""One revision of a repository on the Hugging Face hub, whose files are fetched into its cache."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

# Importing Paddle turns on every library's log, and these would write a line for each request.
_LOGGERS = ("huggingface_hub", "httpx", "httpx2", "urllib3", "filelock")
_BARS = "huggingface_hub"  # This group holds the bar that the library draws for each file.
_QUIET = threading.Lock()  # The logs' levels and the bars' state belong to the whole process.

_LOG_IN = "log in with `hf auth login` (`huggingface-cli login` in older releases) or set HF_TOKEN"
_WAYS_ROUND = (
    "set HF_ENDPOINT to a mirror of the hub, or fetch the model with ModelScope's, AI Studio's or "
    "PaddleNLP's own downloader and give its folder"
)


def is_name(name: str) -> bool:
    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with _QUIET, contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, _LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        is_free = constants.HF_HUB_DISABLE_PROGRESS_BARS is None  # The variable outranks any call.
        if is_free and not utils.are_progress_bars_disabled(_BARS):
            utils.disable_progress_bars(_BARS)
            undo.callback(utils.enable_progress_bars, _BARS)
        yield


@contextlib.contextmanager
def _progress(name: str, folder: Path, sizes: Mapping[str, int]) -> Iterator[None]:
    """Draws one bar by watching the cache, since not every release of the library reports bytes."""
    blobs, ended = folder.parents[1] / "blobs", threading.Event()
    targets = [folder / file for file in sizes]
    total = sum(sizes.values()) or None  # Some mirrors list no sizes.
    earlier = {(path, path.stat().st_mtime) for path in blobs.glob("*.incomplete")}

    def measure() -> None:
        with contextlib.suppress(FileNotFoundError):  # A file is renamed once it is whole.
            whole = sum(path.stat().st_size for path in targets if path.exists())
            parts = {path: path.stat() for path in blobs.glob("*.incomplete")}
            begun = sum(s.st_size for path, s in parts.items() if (path, s.st_mtime) not in earlier)
            bar.update(whole + begun - bar.n)

    def watch() -> None:
        while not ended.wait(0.2):
            measure()

    with utils.tqdm(desc=name, total=total, unit="B", unit_scale=True) as bar:
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
            measure()


class Repository:
    """Where the hub does not answer, the files are those that the cache has."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._failure: Exception | None = None
        self._folder: Path | None = None
        try:
            with _quiet():
                info = hub.model_info(
                    name,
                    revision=revision,
                    files_metadata=True,
                    timeout=constants.HF_HUB_ETAG_TIMEOUT,
                )
            self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        except Exception as error:  # Each version of the hub's HTTP client has its own errors.
            self._failure, self._folder = error, self._cached_folder(error)
            files = filter(Path.is_file, self._folder.rglob("*"))
            self.sizes = {str(f.relative_to(self._folder)): f.stat().st_size for f in files}

    def _cached_folder(self, failure: Exception) -> Path:
        try:
            found = hub.snapshot_download(
                self._name, revision=self._revision, local_files_only=True, allow_patterns=[]
            )
        except errors.LocalEntryNotFoundError:
            raise self._explained(failure) from failure
        return Path(found)

    def _explained(self, error: Exception) -> OSError:
        if isinstance(error, errors.LocalEntryNotFoundError):  # It hides what went wrong.
            error = error.__cause__ if isinstance(error.__cause__, Exception) else error
        said = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        name, reason = repr(self._name), " ".join(said.split()) or type(error).__name__
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(
                f"{name} is gated ({reason}); ask for access on its page on the hub, and {_LOG_IN}"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return FileNotFoundError(
                f"revision is {self._revision!r}, but {name} has no such branch, tag or commit"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return FileNotFoundError(
                f"there is no folder {name}, and the hub shows no model of that name; if it is "
                f"private, {_LOG_IN}"
            )
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            return PermissionError(f"the hub refused {name} ({reason}); {_LOG_IN}")
        if type(error) in (OSError, PermissionError) and getattr(error, "errno", None):
            return OSError(f"{name} cannot be written to the cache ({reason}); HF_HOME moves it")
        return FileNotFoundError(
            f"{name} is not a folder, and Hugging Face did not supply it ({reason}); {_WAYS_ROUND}"
        )

    def lacks(self, what: str) -> OSError:
        """Returns the error for something that is not among the files."""
        if self._failure:
            return self._explained(self._failure)
        return FileNotFoundError(f"{self._name!r} on the hub has no {what}")

    def fetch(self, file: str) -> Path:
        if file not in self.sizes:
            raise self.lacks(file)
        if self._folder and (self._folder / file).exists():
            return self._folder / file
        # The first file records in the cache which commit the revision means. The rest keep to it.
        revision = self._folder.name if self._folder else self._revision
        try:
            with _quiet():
                path = Path(hub.hf_hub_download(self._name, file, revision=revision))
        except Exception as error:
            raise self._explained(error) from error
        self._folder = self._folder or path.parents[file.count("/")]
        return path

    def fetch_all(self, files: Sequence[str]) -> Path:
        """Fetches the files in order, after a first `fetch`, and returns their folder."""
        assert self._folder
        missing = {f: self.sizes.get(f, 0) for f in files if not (self._folder / f).exists()}
        for file in missing.keys() - self.sizes.keys():
            raise self.lacks(file)
        if missing:
            with _progress(self._name, self._folder, missing):
                for file in missing:
                    self.fetch(file)
        return self._folder
