"""Reads a Hugging Face folder's tokenizer as AutoTokenizer does, without its seconds of imports."""

from __future__ import annotations

import base64
import importlib.util
import json
from pathlib import Path

from ..base._config import Config, read_text
from ._json_tokenizer import DEFINITION, JsonTokenizer
from ._marian_tokenizer import MarianTokenizer, read_pieces
from ._tokenizer import Tokenizer
from ._tokenizer_classes import BY_FAMILY, CLASSES, Definition, TokenizerClass
from ._tokenizer_settings import TokenizerSettings, added_token, number_tokens

# These classes take a tokenizer.json as it is.
_PLAIN = (None, "PreTrainedTokenizer", "TokenizersBackend")
_VOCABULARIES = (DEFINITION, "*.model", "vocab.*")


def _from_sentencepiece(path: Path, sentinels: list[str]) -> Definition:
    from sentencepiece import sentencepiece_model_pb2 as schema  # Few folders need protobuf.

    model = schema.ModelProto.FromString(read_pieces(path).serialized_model_proto())
    kinds = schema.ModelProto.SentencePiece
    is_bpe = model.trainer_spec.model_type == schema.TrainerSpec.BPE
    added = [
        added_token(piece.piece, piece.type == kinds.CONTROL, normalized=False)
        for piece in model.pieces
        if piece.type == kinds.CONTROL or (is_bpe and piece.type == kinds.USER_DEFINED)
    ]
    if is_bpe:
        ids = {piece.piece: i for i, piece in enumerate(model.pieces)}
        halves = ((piece[:n], piece[n:]) for piece in ids for n in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        return {"model": {"vocab": ids, "merges": merges}, "added_tokens": added}
    scored = [(piece.piece, piece.score) for piece in model.pieces]
    scored += [(name, 0.0) for name in reversed(sentinels)]
    table = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    normalizer = {"type": "Precompiled", "precompiled_charsmap": table} if table else None
    return {
        "model": {"vocab": scored, "unk_id": model.trainer_spec.unk_id},
        "added_tokens": added,
        "normalizer": normalizer,
    }


def _from_older_files(paths: list[Path], sentinels: list[str]) -> Definition:
    if len(paths) == 2:
        lines = read_text(paths[1]).split("\n")
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        return {"model": {"vocab": Config(paths[0]).values, "merges": merges}}
    return _from_sentencepiece(paths[0], sentinels) if paths else {}


def _surround(definition: Definition, before: list[str], after: list[str]) -> None:
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    first, last = ([{"SpecialToken": {"id": n, "type_id": 0}} for n in s] for s in (before, after))
    text, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [*first, text, *last],
        "pair": [*first, text, *last, other, *last],
        "special_tokens": {n: {"id": n, "ids": [ids[n]], "tokens": [n]} for n in before + after},
    }


def _as_stored(stored: Definition, settings: TokenizerSettings) -> Definition:
    own = {token["content"]: token for token in stored.get("added_tokens") or []}
    own |= {token["content"]: token for token in settings.added(own.values())}
    stored["added_tokens"] = number_tokens(stored["model"]["vocab"], own.values())
    if stored["model"].get("dropout"):  # BPE dropout is for training, and makes the ids random.
        stored["model"]["dropout"] = None
    return stored


def _by_class(
    kind: TokenizerClass, stored: Definition | None, settings: TokenizerSettings
) -> Definition:
    settings.assume(**kind.tokens)
    count, names = settings.get("extra_ids", kind.sentinels), settings.names()
    sentinels = [f"<extra_id_{i}>" for i in range(count if kind.sentinels else 0)]
    around, more = kind.around, list(map(added_token, sentinels))
    has_file = stored is not None
    if stored is None:
        stored = _from_older_files([settings.path.with_name(n) for n in kind.files], sentinels)
        more += stored.pop("added_tokens", [])
    definition = {"version": "1.0", **kind.pipeline(stored, settings)}
    definition["post_processor"] = stored.get("post_processor")
    if not (around or has_file):  # A tokenizer.json outranks these two settings.
        ends = [[key] * settings.flag(f"add_{key}", False) for key in ("bos_token", "eos_token")]
        around = ends[0], ends[1]
    added = settings.added(stored.get("added_tokens") or [], more, **kind.flags)
    definition["added_tokens"] = number_tokens(definition["model"]["vocab"], added)
    if around:
        _surround(definition, *([names[key] for key in keys if key in names] for keys in around))
    return definition


def _converted(settings: TokenizerSettings) -> Definition | None:
    """Lets transformers convert a tokenizer whose class is not among CLASSES."""
    import transformers

    try:
        made = transformers.AutoTokenizer.from_pretrained(
            settings.path.parent, trust_remote_code=False
        )
    except Exception:  # The class may need the folder's own code. The model still takes ids.
        return None
    settings.assume(**made.special_tokens_map)
    return json.loads(made.backend_tokenizer.to_str()) if made.is_fast else None


def _is_misnamed(name: str | None, stored: Definition) -> bool:
    """Says whether the settings name a class that does not fit the stored kind of vocabulary."""
    if name == "T5Tokenizer":
        return not isinstance(stored["model"]["vocab"], list)
    byte_level = "ByteLevel" in str([stored.get("pre_tokenizer"), stored.get("decoder")])
    is_bpe = "merges" in stored["model"]
    return name in CLASSES and (not is_bpe or (name == "LlamaTokenizer" and byte_level))


def _definition(name: str | None, settings: TokenizerSettings) -> Definition | None:
    folder, kind = settings.path.parent, CLASSES.get(name or "")
    stored = Config(folder / DEFINITION).values if (folder / DEFINITION).exists() else None
    if stored and (name in _PLAIN or _is_misnamed(name, stored)):
        return _as_stored(stored, settings)
    if kind and (stored or all((folder / file).exists() for file in kind.files)):
        return _by_class(kind, stored, settings)
    has_vocabulary = any(path for pattern in _VOCABULARIES for path in folder.glob(pattern))
    converts = not kind and has_vocabulary and importlib.util.find_spec("transformers")
    converted = _converted(settings) if converts else None
    return converted or (stored and _as_stored(stored, settings))


def _unknown_token(definition: Definition, settings: TokenizerSettings) -> str:
    """Finds the unknown token, but not an end token that only fills that role in the settings."""
    model, special = definition["model"], {t["content"] for t in definition["added_tokens"]}
    index = model.get("unk_id")
    own = model.get("unk_token") if index is None else model["vocab"][index][0]
    names = filter(None, [own, settings.names().get("unk_token")])
    return next((name for name in names if "unk" in name.lower() or name not in special), "<unk>")


def read_folder_tokenizer(config: Config, paddle_library: bool = False) -> Tokenizer | None:
    """Reads the tokenizer that lies beside the model's `config`, if there is one."""
    folder, family = config.path.parent, config.get("model_type", "")
    if family == "marian" and (folder / "source.spm").exists():
        return MarianTokenizer.of_checkpoint(folder)
    settings = TokenizerSettings(folder)
    usual = next((name for start, name in BY_FAMILY.items() if family.startswith(start)), None)
    name = settings.get("tokenizer_class", config.get("tokenizer_class", usual))
    try:
        definition = _definition(name and name.removesuffix("Fast"), settings)
        if definition is None:
            return None
        # transformers leaves the spaces of a BPE alone, whatever the setting says.
        is_bpe = "merges" in definition["model"]
        return JsonTokenizer(
            json.dumps(definition, ensure_ascii=False).encode(),
            settings.chat(),
            settings.names().get("pad_token"),
            _unknown_token(definition, settings),
            settings.flag("clean_up_tokenization_spaces", False) and not is_bpe,
            settings.flag("split_special_tokens", False),
            ends_once=name == "ByT5Tokenizer",
        )
    except Exception as error:  # The libraries raise nothing narrower.
        raise ValueError(
            f"{folder} has no valid tokenizer of the class {name or DEFINITION}: {error}"
        ) from error
