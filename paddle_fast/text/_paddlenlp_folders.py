"""Reads the settings, special tokens and chat template that PaddleNLP saves with a tokenizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._chat import ChatTemplate
from ._json_tokenizer import DEFINITION
from ._languages import MBART, MBART_50
from ._piece_classes import LLAMA_3_TOKENS, PADDLENLP
from ._piece_tokenizer import PieceTokenizer, Unsupported
from ._tokenizer_settings import Added, TokenizerSettings, added_token, values_in

# PaddleNLP 3's classes that run a tokenizer.json.
FAST_CLASSES = [f"{name}TokenizerFast" for name in ("Gemma", "GPT", "Llama", "Pretrained", "Qwen2")]

# A folder that names no class gets the first of its family's whose files it has.
_BY_FAMILY = {
    "bart": ["Bart"],
    "gemma": ["Gemma"],
    "gpt": ["GPT", "GPTChinese"],
    "llama": ["Llama"],
    "mbart": ["MBart"],
    "opt": ["GPT"],
    "pegasus": ["PegasusChinese"],
    "qwen2": ["Qwen2"],
    "t5": ["T5"],
    "unified_transformer": ["UnifiedTransformer"],
    "unimo": ["UNIMO"],
}

# Special tokens that the vocabulary lacks get their ids in this order.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# These classes keep the spaces around a special token that special_tokens_map.json leaves out.
_KEEP_SPACES = ("BartTokenizer", "GemmaTokenizer", "GPTTokenizer", "Qwen2Tokenizer")

# PaddleNLP's own kind of template has parts for the opening, for a past turn and for the query.
# This gives each part its variables.
_TURNS = """\
{% set system = messages[0].content if messages[0].role == "system" else undefined %}
{% set turns = messages[(1 if system is defined else 0):] %}
{% if turns | map(attribute="role") | list != ["user", "assistant"] * (turns | length // 2) \
+ ["user"] %}
{{ raise_exception("the roles must be user and assistant in turn, and end with user") }}
{% endif %}
{% set is_training, length = false, turns | length // 2 + 1 %}
SYSTEM{% for index in range(length - 1) %}
{% set user, bot = turns[2 * index].content, turns[2 * index + 1].content %}
{% set is_first, is_last = index == 0, false %}
TURN{% endfor %}
{% set query, index = turns[-1].content, length - 1 %}
{% set is_first, is_last = length == 2, false %}
QUERY"""


def _as_one_template(parts: Mapping[str, Any]) -> str:
    def apart(*sources: str) -> str:
        """Each keeps its own variables, and the white space that it has as a whole template."""
        return "".join("{% with %}\n" + source + '{{ "" }}{% endwith %}\n' for source in sources)

    refusal = '{{ raise_exception("it has no conversation, so it takes one message") }}'
    before, rest = _TURNS.split("SYSTEM")
    between, after = rest.removesuffix("QUERY").split("TURN")
    system, turn = apart(parts.get("system") or ""), apart(*parts.get("conversation") or [refusal])
    return before + system + between + turn + after + apart(parts.get("query") or "{{ query }}")


class PaddleNLPSettings(TokenizerSettings):
    def named(self) -> dict[str, Any]:
        """Leaves out such settings as GPT's eol_token, which name no special token."""
        return {role: token for role, token in super().named().items() if role in _ROLES}

    def chat(self) -> ChatTemplate | None:
        own = values_in(self.path.with_name("chat_template.json"))
        source = own.get("chat_template", own) or self.get("chat_template", None)
        if isinstance(source, dict) and source.keys() & {"system", "conversation", "query"}:
            source = _as_one_template(source)
        if not isinstance(source, str):
            return super().chat()
        # Unlike transformers, PaddleNLP keeps a template's last newline.
        kept = source + "\n" if source.endswith("\n") else source
        return ChatTemplate(kept, self.names(), self.get("chat_control_tokens", []))


def paddlenlp_class(family: str, settings: TokenizerSettings) -> str | None:
    """Names the class, unless the files are those of transformers, or there are none."""
    folder = settings.path.parent
    name = settings.get("tokenizer_class", settings.get("init_class", None))
    if "backend" in settings.values:  # transformers 5 writes this setting.
        return None
    names = [name] if name else [f"{stem}Tokenizer" for stem in _BY_FAMILY.get(family, [])]
    for one in names:
        if one in PADDLENLP and PADDLENLP[one].is_in(folder):
            return one
    if (folder / DEFINITION).exists():
        return name if name in FAST_CLASSES else None
    return None if name in PADDLENLP else name


def _further_tokens(name: str, settings: TokenizerSettings) -> list[str]:
    """Returns the class's additional_special_tokens, for a folder that does not list them."""
    sentinels = [f"<extra_id_{i}>" for i in range(settings.get("extra_ids", 100))]
    by_class = {"MBart50Tokenizer": MBART_50, "MBartTokenizer": MBART, "T5Tokenizer": sentinels}
    return {**by_class, "PegasusChineseTokenizer": ["<mask_1>"]}.get(name, [])


def read_paddlenlp_tokenizer(name: str, settings: TokenizerSettings) -> PieceTokenizer:
    """Gives the tokenizer that PaddleNLP's from_pretrained does."""
    if name not in PADDLENLP:
        raise Unsupported(f"its class is {name}, and not one of {', '.join(PADDLENLP)}")
    kind, added = PADDLENLP[name], settings.stored_ids()
    is_version_2 = "added_tokens_decoder" not in settings.values
    settings.assume(**kind.tokens)
    if name in _KEEP_SPACES:
        settings.values |= {role: added_token(token) for role, token in settings.named().items()}
    settings.values |= values_in(settings.path.with_name("special_tokens_map.json"))
    special = [settings.get(role, None) for role in _ROLES]
    special += settings.get("additional_special_tokens", []) or _further_tokens(name, settings)
    strips = name != "Llama3Tokenizer"
    if not strips:  # This class leaves all to tiktoken, and gained its first token in version 3.
        special = LLAMA_3_TOKENS + [added_token(token)["content"] for token in special if token]
        if is_version_2:
            settings.values |= {"add_bos_token": False, "add_eos_token": False}
    found: dict[str, Added] = {}
    for token in filter(None, special):
        # A token that is only a string takes the white space on both its sides.
        own = added_token(token, lstrip=strips, rstrip=strips)
        # If a token has several roles, version 2 prefers one that gives it flags.
        if own["content"] not in found or (is_version_2 and not isinstance(token, str)):
            found[own["content"]] = own
    # Version 3 reads the ids of the other added tokens, but does not look for them in a text.
    for word in added if is_version_2 else []:
        found.setdefault(word, added_token(word, special=False, lstrip=True, rstrip=True))
    return kind.of_checkpoint(settings, list(found.values()), added)
