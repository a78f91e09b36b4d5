"""Fast Transformer text generation for PaddlePaddle.

The names in `__all__` are the public interface; every module beneath this one is private.
"""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from typing import TYPE_CHECKING, Any

from .engine._nvidia_wheels import offer_to_paddle as _offer_to_paddle
from .engine._saved_graphs import watch_loaders as _watch_loaders

if TYPE_CHECKING:
    from .engine._library import load_ops
    from .generation._conversation import Conversation
    from .generation._export import export
    from .generation._model import Model, load
    from .generation._results import Generation
    from .generation._stream import Token
    from .layers._swap import accelerate, disable_fast_encoder, enable_fast_encoder
    from .layers.fastertransformer._t5 import FTT5, FTT5Decoding, FTT5Encoder
    from .layers.fastertransformer._weights import FTT5DecodingWeight, FTT5EncoderWeight
    from .layers.paddlenlp._decoder import (
        InferTransformerDecoder,
        get_op_cache_config,
        infer_transformer_decoder,
        transfer_param,
    )
    from .layers.paddlenlp._decoding import InferTransformerDecoding
    from .layers.paddlenlp._embeddings import position_encoding_init
    from .layers.paddlenlp._faster_decoder import FasterDecoder
    from .layers.paddlenlp._faster_transformer import FasterTransformer
    from .layers.paddlenlp._generator import TransformerGenerator
    from .layers.paddlenlp._infer_model import InferTransformerModel

__all__ = [
    "FTT5",
    "Conversation",
    "FTT5Decoding",
    "FTT5DecodingWeight",
    "FTT5Encoder",
    "FTT5EncoderWeight",
    "FasterDecoder",
    "FasterTransformer",
    "Generation",
    "InferTransformerDecoder",
    "InferTransformerDecoding",
    "InferTransformerModel",
    "Model",
    "Token",
    "TransformerGenerator",
    "accelerate",
    "disable_fast_encoder",
    "enable_fast_encoder",
    "export",
    "get_op_cache_config",
    "infer_transformer_decoder",
    "load",
    "load_ops",
    "position_encoding_init",
    "transfer_param",
]

# Imported on first use: the core, and the command's help and diagnosis, work without Paddle.
_HOMES = [
    ".engine._library",
    ".generation._model",
    ".generation._stream",
    ".generation._export",
    ".layers._swap",
    ".layers.paddlenlp._decoder",
    ".layers.paddlenlp._decoding",
    ".layers.paddlenlp._faster_decoder",
    ".layers.paddlenlp._faster_transformer",
    ".layers.paddlenlp._infer_model",
    ".layers.paddlenlp._generator",
    ".layers.paddlenlp._embeddings",
    ".layers.fastertransformer._weights",
    ".layers.fastertransformer._t5",
]

_NO_PADDLE = (
    "paddle_fast needs PaddlePaddle. For a CPU, install paddlepaddle (the extra paddle-fast[cpu]); "
    "for an NVIDIA GPU, paddlepaddle-gpu (the extra paddle-fast[gpu]). Install only one of them."
)

if importlib.util.find_spec("paddle") is None:
    warnings.warn(_NO_PADDLE, stacklevel=2)
_offer_to_paddle()
_watch_loaders()


def _require_paddle() -> None:
    if importlib.util.find_spec("paddle") is None:
        raise ImportError(_NO_PADDLE)


def __getattr__(name: str) -> Any:
    if name in __all__:
        _require_paddle()
        for home in _HOMES:
            module = importlib.import_module(home, __name__)
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
