"""Finds the settings, checkpoint and vocabularies of a PaddleNLP training run, or of a folder."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from ..base._config import Config
from ..base._names import right_name, unknown
from ..text._word_tokenizer import CODES

YAML_SUFFIXES = (".yaml", ".yml")
_CHECKPOINT = "transformer.pdparams"
_VOCABULARIES = ("vocab_file", "src_vocab", "trg_vocab")

# These keys are read. Any other is for training, unless it is another name for one of these.
_KEYS = """
    d_model d_inner_hid n_head n_layer num_encoder_layers num_decoder_layers max_length
    weight_sharing activation normalize_before
    beam_size n_best max_out_len alpha use_rel_len diversity_rate decoding_strategy
    beam_search_version topk topp
    bos_idx eos_idx unk_idx pad_idx bos_token eos_token unk_token pad_token special_token pad_factor
    init_from_params vocab_file src_vocab trg_vocab
""".split()  # noqa: SIM905
# Only translate reads these, so a YAML's key that is merely like one is no error.
_TEXT_KEYS = ("bpe_codes", "src_lang", "trg_lang")


class RunConfig(Config):
    """A training YAML, with the caller's `given` settings in place of its own."""

    def __init__(self, path: Path, given: Mapping[str, object]) -> None:
        super().__init__(path)
        for key in map(str, self.values):
            if key not in (*_KEYS, *_TEXT_KEYS) and (right := right_name(key, _KEYS)):
                raise ValueError(f"{path} has the setting {key!r}; its name is {right}")
        for key in given:
            if key not in (known := [*_KEYS, *_TEXT_KEYS]):
                raise TypeError(unknown("load", key, known))
        # PaddleNLP's YAMLs write an empty value as None, which YAML reads as a string.
        stored = {key: value for key, value in self.values.items() if value not in ("None", "")}
        self.given, self.values = given, {**stored, **given}

    def name(self, key: str) -> str:
        return key if key in self.given else super().name(key)

    def refuse(self, keys: Collection[str], reason: str) -> None:
        """Raises if the caller gave one of these unused keys. In the YAML they are harmless."""
        for key in self.given:
            if key in keys:
                raise ValueError(f"{key} would have no effect: {reason}")

    def find(self, key: str) -> Path | None:
        """Resolves a path. One in the YAML is relative to where training ran, which is unknown."""
        if (value := self.get(key, None)) is None:
            return None
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{self.name(key)} is {value!r}; it must be a path")
        folder = self.path.absolute().parent
        bases = [Path.cwd()] if key in self.given else [folder, folder.parent, Path.cwd()]
        tried = list(dict.fromkeys((base / Path(value).expanduser()).resolve() for base in bases))
        found = [path for path in tried if path.exists()]
        if len(found) == 1:
            return found[0]
        said = f"{self.name(key)} is {str(value)!r}"
        cure = f"give the path as {_as_keyword_or_flag(key)}"
        if found:
            raise ValueError(f"{said}, which may be {' or '.join(map(str, found))}; {cure}")
        raise FileNotFoundError(f"{said}, but there is no {' or '.join(map(str, tried))}; {cure}")


def _as_keyword_or_flag(key: str) -> str:
    return f"{key}, or with --{key.replace('_', '-')}"


def _only_file(folder: Path, usual: str, patterns: list[str], cure: str) -> Path:
    found = sorted(path for pattern in patterns for path in folder.glob(pattern))
    if folder / usual in found:
        return folder / usual
    if not found:
        raise FileNotFoundError(f"{folder} has no {usual}; {cure}")
    if len(found) > 1:
        raise ValueError(f"{folder} holds {', '.join(path.name for path in found)}; {cure}")
    return found[0]


def read_config(path: Path, given: Mapping[str, object]) -> RunConfig:
    """`path` is a YAML, or a folder with one."""
    if path.is_dir():
        patterns = [f"*{suffix}" for suffix in YAML_SUFFIXES]
        path = _only_file(path, "transformer.yaml", patterns, "give the path of the model's YAML")
    return RunConfig(path, given)


def find_checkpoint(config: RunConfig, in_folder: bool) -> Path:
    """Finds the weights. A folder ignores its YAML's init_from_params, which may be stale."""
    followed = "init_from_params" in config.given or not in_folder
    path = (config.find("init_from_params") if followed else None) or config.path.parent
    cure = f"name the checkpoint as {_as_keyword_or_flag('init_from_params')}"
    return _only_file(path, _CHECKPOINT, ["*.pdparams"], cure) if path.is_dir() else path


def find_vocabularies(
    config: RunConfig, checkpoint: Path, in_folder: bool
) -> tuple[Path, Path] | None:
    """Finds the source and target files: those given, the YAML's, or those beside the model."""
    given = in_folder or any(key in config.given for key in _VOCABULARIES)
    joined, source, target = (
        None if given and key not in config.given else config.find(key) for key in _VOCABULARIES
    )
    if joined and (source or target):
        raise ValueError("give vocab_file, or src_vocab and trg_vocab, but not both")
    if one := joined or source or target:  # As in PaddleNLP's scripts, one alone serves both.
        return source or one, target or one
    for folder in (config.path.parent, checkpoint.parent):
        pair = folder / "src_vocab.txt", folder / "trg_vocab.txt"
        if any(path.exists() for path in pair):
            return pair
        if (one := folder / "vocab.txt").exists():
            return one, one
    return None


def read_codes(config: RunConfig, checkpoint: Path, vocabulary: Path) -> bytes | None:
    """Reads the BPE codes that are named, or else those beside the model or its vocabulary."""
    beside = (path.with_name(CODES) for path in (config.path, checkpoint, vocabulary))
    path = config.find("bpe_codes") or next(filter(Path.is_file, beside), None)
    return path.read_bytes() if path else None
