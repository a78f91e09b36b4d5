"""Reads a folder's tokenizer as its library's AutoTokenizer does, without seconds of imports."""

from __future__ import annotations

import base64
import importlib.util
import json
import warnings
from pathlib import Path

from ..base._config import Config, read_text
from ._json_tokenizer import DEFINITION, JsonTokenizer
from ._languages import with_languages
from ._marian_tokenizer import MarianTokenizer, read_pieces
from ._paddlenlp_folders import (
    FAST_CLASSES,
    PaddleNLPSettings,
    paddlenlp_class,
    read_paddlenlp_tokenizer,
)
from ._piece_classes import TRANSFORMERS
from ._piece_tokenizer import Unsupported
from ._subword_tokenizer import SubwordTokenizer
from ._tokenizer import Tokenizer
from ._tokenizer_classes import (
    BY_FAMILY,
    CLASSES,
    Around,
    Definition,
    TokenizerClass,
    asked_ends,
    merges_of,
)
from ._tokenizer_settings import TokenizerSettings, added_token, number_tokens

# These classes take a tokenizer.json as it is.
_PLAIN = (None, "PreTrainedTokenizer", "TokenizersBackend")
_UNIGRAM = ("MBart50Tokenizer", "MBartTokenizer", "PegasusTokenizer", "T5Tokenizer")
_VOCABULARIES = (DEFINITION, "*.model", "vocab.*")


def _from_sentencepiece(path: Path, kind: TokenizerClass, sentinels: list[str]) -> Definition:
    from sentencepiece import sentencepiece_model_pb2 as schema  # Few folders need protobuf.

    model = schema.ModelProto.FromString(read_pieces(path).serialized_model_proto())
    kinds = schema.ModelProto.SentencePiece
    is_bpe = model.trainer_spec.model_type == schema.TrainerSpec.BPE
    added = [
        added_token(piece.piece, piece.type == kinds.CONTROL, normalized=False)
        for piece in model.pieces
        if piece.type == kinds.CONTROL or (is_bpe and piece.type == kinds.USER_DEFINED)
    ]
    scores = {piece.piece: piece.score for piece in model.pieces}
    names = kind.reorder(list(scores))
    table = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    normalizer = {"type": "Precompiled", "precompiled_charsmap": table} if table else None
    if is_bpe:
        ids = {name: i for i, name in enumerate(names)}
        vocabulary: Definition = {"vocab": ids, "merges": merges_of(ids)}
    else:
        scored = [(name, scores.get(name, 0.0)) for name in [*names, *reversed(sentinels)]]
        vocabulary = {"vocab": scored, "unk_id": model.trainer_spec.unk_id}
    return {"model": vocabulary, "added_tokens": added, "normalizer": normalizer}


def _from_older_files(folder: Path, kind: TokenizerClass, sentinels: list[str]) -> Definition:
    paths = [folder / name for name in kind.files]
    if len(paths) == 2:
        lines = read_text(paths[1]).split("\n")
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        return {"model": {"vocab": Config(paths[0]).values, "merges": merges}}
    return _from_sentencepiece(paths[0], kind, sentinels) if paths else {}


def _surround(definition: Definition, around: Around, settings: TokenizerSettings) -> None:
    names = settings.names()
    before, after = ([names[key] for key in keys if key in names] for keys in around)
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
    count = settings.get("extra_ids", kind.sentinels)
    sentinels = [f"<extra_id_{i}>" for i in range(count if kind.sentinels else 0)]
    around, more = kind.around, list(map(added_token, [*sentinels, *kind.extra]))
    has_file = stored is not None
    if stored is None:
        stored = _from_older_files(settings.path.parent, kind, sentinels)
        more += stored.pop("added_tokens", [])
    definition = {"version": "1.0", **kind.pipeline(stored, settings)}
    definition["post_processor"] = stored.get("post_processor")
    if not (around or has_file):  # A tokenizer.json outranks these two settings.
        around = asked_ends(settings.values)
    added = settings.added(stored.get("added_tokens") or [], more, **kind.flags)
    definition["added_tokens"] = number_tokens(definition["model"]["vocab"], added)
    if around:
        _surround(definition, around, settings)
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
    if name in _UNIGRAM:
        return not isinstance(stored["model"]["vocab"], list)
    byte_level = "ByteLevel" in str([stored.get("pre_tokenizer"), stored.get("decoder")])
    is_bpe = "merges" in stored["model"]
    return name in CLASSES and (not is_bpe or (name == "LlamaTokenizer" and byte_level))


def _definition(name: str | None, settings: TokenizerSettings) -> Definition | None:
    folder, kind = settings.path.parent, CLASSES.get(name or "")
    stored = Config(folder / DEFINITION).values if (folder / DEFINITION).exists() else None
    if stored and name in FAST_CLASSES:
        definition = _as_stored(stored, settings)
        if name.startswith(("Gemma", "Llama")):
            settings.assume(add_bos_token=True)
            _surround(definition, asked_ends(settings.values), settings)
        return definition
    if stored and (name in _PLAIN or _is_misnamed(name, stored)):
        return _as_stored(stored, settings)
    if kind and (stored or all((folder / file).exists() for file in kind.files)):
        return _by_class(kind, stored, settings)
    has_vocabulary = any(path for pattern in _VOCABULARIES for path in folder.glob(pattern))
    converts = not kind and has_vocabulary and importlib.util.find_spec("transformers")
    converted = _converted(settings) if converts else None
    return converted or (stored and _as_stored(stored, settings))


def _json_tokenizer(name: str | None, settings: TokenizerSettings) -> JsonTokenizer | None:
    definition = _definition(name, settings)
    if definition is None:
        return None
    model, added = definition["model"], {token["content"] for token in definition["added_tokens"]}
    index = model.get("unk_id")
    # transformers leaves the spaces of a BPE alone, whatever the setting says.
    cleans = "merges" not in model or name in FAST_CLASSES
    return JsonTokenizer(
        json.dumps(definition, ensure_ascii=False).encode(),
        settings.chat(),
        settings.names().get("pad_token"),
        settings.unknown(
            model.get("unk_token") if index is None else model["vocab"][index][0], added
        ),
        cleans and settings.flag("clean_up_tokenization_spaces", name in FAST_CLASSES),
        settings.flag("split_special_tokens", False),
        ends_once=name == "ByT5Tokenizer",
    )


def _class_name(config: Config, settings: TokenizerSettings, paddle_library: bool) -> str | None:
    family, has_file = config.get("model_type", ""), settings.path.with_name(DEFINITION).exists()
    # transformers distrusts the class that the folders of these two families name.
    if family == "qwen2":
        return "Qwen2Tokenizer"
    if family == "ernie4_5":
        return None if has_file else "Ernie4_5Tokenizer"
    if family == "llama" and paddle_library and has_file:  # PaddleFormers takes the file as it is.
        return None
    usual = next((name for start, name in BY_FAMILY.items() if family.startswith(start)), None)
    name = settings.get("tokenizer_class", config.get("tokenizer_class", usual))
    return name and name.removesuffix("Fast")


def _read(name: str | None, settings: TokenizerSettings) -> SubwordTokenizer | None:
    if name not in TRANSFORMERS:
        return _json_tokenizer(name, settings)
    kind = TRANSFORMERS[name]
    if not kind.is_in(settings.path.parent):
        return None
    settings.assume(**kind.tokens)
    return kind.of_checkpoint(settings, settings.added([]), settings.stored_ids())


def read_folder_tokenizer(config: Config, paddle_library: bool = False) -> Tokenizer | None:
    """Reads the tokenizer that lies beside the model's `config`, if there is one.

    PaddleNLP's classes have the names of transformers' and other rules, so `paddle_library` says
    whether one of Paddle's libraries wrote the folder.
    """
    folder, family = config.path.parent, config.get("model_type", "")
    if family == "marian" and (folder / "source.spm").exists():
        return MarianTokenizer.of_checkpoint(folder)
    settings = TokenizerSettings(folder)
    own = paddlenlp_class(family, settings) if paddle_library else None
    name = own or _class_name(config, settings, paddle_library)
    if own:
        settings = PaddleNLPSettings(folder)
    try:
        tokenizer: SubwordTokenizer | None
        if own and own not in FAST_CLASSES:
            tokenizer = read_paddlenlp_tokenizer(own, settings)
        else:
            tokenizer = _read(name, settings)
        return tokenizer and with_languages(tokenizer, name, settings)
    except Unsupported as reason:  # The model still takes ids.
        warnings.warn(f"the tokenizer in {folder} is not read: {reason}", stacklevel=2)
        return None
    except Exception as error:  # The libraries raise nothing narrower.
        raise ValueError(
            f"{folder} has no valid tokenizer of the class {name or DEFINITION}: {error}"
        ) from error
