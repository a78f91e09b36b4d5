"""Finds a model's folder or YAML and its adapter, and chooses the files to fetch from the hub."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ..base import _checks
from ..base._config import Config
from ._adapter import ADAPTER_FILES, Adapter, adapter_settings, read_adapter
from ._training_run import YAML_SUFFIXES
from ._weight_files import WEIGHT_FILES

if TYPE_CHECKING:
    from ._hub import Repository

Name = str | os.PathLike[str]
Check = Callable[[Config], None]

_CONFIG = "config.json"

_TEXT_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "vocab.*",
    "target_vocab.json",
    "*.model",
    "*.spm",
    "*.tiktoken",
]
# Gemma 3's tokenizer.json, of 33 MB, is among the largest. A larger *.model holds weights.
_LARGEST_TEXT_FILE = 128 << 20


def _is_text_file(file: str, size: int) -> bool:
    fits = any(fnmatch.fnmatchcase(file, pattern) for pattern in _TEXT_FILES)
    return fits and "/" not in file and size <= _LARGEST_TEXT_FILE


def _holds_model(files: Collection[str]) -> bool:
    """Paddle's libraries save a config.json beside an adapter, so that alone does not show it."""
    return _CONFIG in files and any(file in files for file in WEIGHT_FILES)


def _one_form(repository: Repository, forms: Collection[str]) -> list[str]:
    """Returns the files of the first form of the weights that the repository has."""
    file = next((form for form in forms if form in repository.sizes), None)
    if file is None:
        raise repository.lacks(f"weights: it needs one of {', '.join(forms)}")
    if not file.endswith(".json"):
        return [file]
    return sorted(set(Config(repository.fetch(file)).section("weight_map").values.values()))


def _fetch(repository: Repository, check: Check | None, with_model: bool = True) -> Path:
    """Fetches the repository's adapter, if it has one, and its model, unless that is elsewhere."""
    # Weights come last, so that a cache that has them is whole.
    files = [file for file, size in repository.sizes.items() if _is_text_file(file, size)]
    adapters = [file for file in ADAPTER_FILES if file in repository.sizes]
    if not (adapters or with_model):
        raise repository.lacks(f"adapter: it needs {' or '.join(ADAPTER_FILES)}")
    if with_model and (not adapters or _holds_model(repository.sizes)):
        config = Config(repository.fetch(_CONFIG))
        if check:
            check(config)
        named = config.get("transformers_weights", None)
        files += _one_form(repository, [named] if named else WEIGHT_FILES)
    for file in adapters:
        repository.fetch(file)
        files += _one_form(repository, ADAPTER_FILES[file])
    return repository.fetch_all(files)


def _repository(name: Name, revision: str | None, role: str = "model") -> Repository:
    """Opens a name that is no folder on the hub, unless it was meant as a path."""
    path = Path(name).expanduser()
    if path.exists():
        raise NotADirectoryError(
            f"{path} is a file; give the folder that holds the {role}"
            + (", or a PaddleNLP model's YAML" if role == "model" else "")
        )
    from . import _hub  # Its library is slow to import, and a local folder does not need it.

    if not (isinstance(name, str) and _hub.is_name(name)):
        raise FileNotFoundError(f"the {role} folder {os.fspath(name)} does not exist")
    if Path(path.parts[0]).is_dir():
        raise FileNotFoundError(
            f"the {role} folder {name} does not exist; the hub is not asked for it, since "
            f"{path.parts[0]} is a folder here"
        )
    return _hub.Repository(name, revision)


def find_folder(name: Name, revision: str | None = None, check: Check | None = None) -> Path:
    """Returns the model's folder, or the YAML of a PaddleNLP training run.

    `check` sees the config.json of a model on the hub before its weights are fetched.
    """
    path = Path(name).expanduser()
    if revision is not None and not _checks.text("revision", revision):
        raise ValueError("revision is ''; it must name a branch, a tag or a commit")
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    if is_yaml and not path.exists():
        raise FileNotFoundError(f"the YAML {path} does not exist")
    if not (is_yaml or path.is_dir()):
        return _fetch(_repository(name, revision), check)
    if revision is not None:
        raise ValueError(
            f"revision is {revision!r}, but {path} is local; only a model on the hub has revisions"
        )
    return path


def find_adapter(name: Name) -> Config:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _fetch(_repository(name, None, "adapter"), None, with_model=False)
    if (settings := adapter_settings(folder)) is None:
        raise FileNotFoundError(f"{folder} holds no adapter: it needs {' or '.join(ADAPTER_FILES)}")
    return settings


def _find_base(settings: Config, check: Check) -> Path:
    key, advice = "base_model_name_or_path", "load the base model, and give this one as adapter="
    base, folder = settings.get(key, None), settings.path.parent
    if not base:
        raise ValueError(f"{folder} holds only an adapter, which does not name its base; {advice}")
    try:
        base = _checks.text(settings.name(key), base)
        is_local = Path(base).expanduser().is_dir()
        return find_folder(base, None if is_local else settings.get("revision", None), check)
    except OSError as error:
        raise type(error)(f"{settings.name(key)} is {base!r}, but {error}. Or {advice}") from error


def find_model(
    name: Name, revision: str | None, adapter: Name | None, check: Check
) -> tuple[Path, Adapter | None]:
    """Returns the base model's folder or YAML, and the adapter that is given or that lies there."""
    # An adapter is read first, so that a bad one is refused before its base is fetched.
    found = None if adapter is None else read_adapter(find_adapter(adapter))
    folder = find_folder(name, revision, check)
    beside = adapter_settings(folder)
    if beside and not found:
        found = read_adapter(beside)
        if not _holds_model(os.listdir(folder)):
            folder = _find_base(beside, check)
            beside = adapter_settings(folder)
    if beside and found and beside.path.parent.resolve() != found.settings.path.parent.resolve():
        raise ValueError(
            f"{folder} has an adapter of its own, so it cannot take {found.settings.path.parent} "
            "too; give a base model that has none"
        )
    return folder, found
