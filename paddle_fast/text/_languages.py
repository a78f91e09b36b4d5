"""The language codes of NLLB, M2M100 and mBART, and where a text carries them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ..base._config import Config
from ._subword_tokenizer import SubwordTokenizer
from ._tokenizer import Languages, Tokenizer

_codes = str.split

# No file lists these codes, whose order gives them their ids.
MBART = _codes(
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT "
    "lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
MBART_50 = MBART + _codes(
    "af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF "
    "pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)
_M2M100 = _codes(
    "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu "
    "ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr "
    "ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk "
    "ur uz vi wo xh yi yo zh zu"
)
M2M100 = {"m2m100": _M2M100, "wmt21": _codes("en ha is ja cs ru zh de")}
_NLLB = re.compile("[a-z]{3}_[A-Z][a-z]{3}")


class Multilingual(Tokenizer):
    """Adds the codes to another tokenizer's ids. Its views share that tokenizer."""

    languages: Languages

    def __init__(self, text: Tokenizer, languages: Languages) -> None:
        self._text, self.languages = text, languages
        self.pad_id, self.clean_up = text.pad_id, text.clean_up
        self.split_special_tokens = text.split_special_tokens

    def _code(self, side: str, code: str | None) -> int:
        if code is None:
            raise ValueError(f"this model's folder names no {side} language; give {side}_language")
        return self.languages.ids[code]

    def encode(self, text: str, literal: bool = False) -> list[int]:
        ids, code = self._text.encode(text, literal), self._code("source", self.languages.source)
        return [*ids, code] if self.languages.ends_source else [code, *ids]

    def encode_output(self, text: str, literal: bool = False, whole: bool = False) -> list[int]:
        ids = self._text.encode_output(text, literal, whole)
        if whole and not self.languages.starts_output:
            return [self._code("target", self.languages.target), *ids]
        return ids

    def has_unknown(self, ids: Sequence[int]) -> bool:
        return self._text.has_unknown(ids)

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        return self._text.token_bytes(vocabulary)

    def join(self, ids: Sequence[int], special: bool = False) -> str:
        hidden = set() if special else set(self.languages.ids.values())
        return self._text.join([token for token in ids if token not in hidden], special)

    def save(self, folder: Path) -> dict[str, object]:
        return {"kind": "multilingual", "text": self._text.save(folder), **self.languages._asdict()}


def with_languages(text: SubwordTokenizer, name: str | None, settings: Config) -> Tokenizer:
    """Returns `text` itself unless its class, `name`, has language codes."""
    spelling, is_mbart_25 = "{}", name == "MBartTokenizer"
    ends_source = is_mbart_25
    if name in ("MBartTokenizer", "MBart50Tokenizer"):
        codes, english = MBART if is_mbart_25 else MBART_50, "en_XX"
    elif name == "M2M100Tokenizer":
        codes, english = M2M100[settings.choice("language_codes", M2M100, "m2m100")], "en"
        spelling = "__{}__"
    elif name == "NllbTokenizer":
        codes, english = sorted(filter(_NLLB.fullmatch, text.added_names())), "eng_Latn"
        ends_source = settings.flag("legacy_behaviour", False)
    else:
        return text
    # A model that was taught a further language names its token in the settings.
    source, target = settings.get("src_lang", english), settings.get("tgt_lang", None)
    ids = {}
    for code in filter(None, [*codes, source, target]):
        if (token := text.token_id(spelling.format(code))) is None:
            raise ValueError(f"its vocabulary lacks the language code {code!r}")
        ids[code] = token
    return Multilingual(text, Languages(ids, source, target, is_mbart_25, ends_source))
