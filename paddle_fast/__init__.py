"""Fast Transformer text generation for PaddlePaddle.

The names in `__all__` are the public interface; every module beneath this one is private.
"""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from typing import TYPE_CHECKING

from .engine._nvidia_wheels import preload_nvidia_wheels as _preload_nvidia_wheels
from .engine._saved_graphs import watch_loaders as _watch_loaders

# Each name is imported on first use, so that the command's help and diagnosis work without Paddle.
_MODULES = {
    "BusyError": ".engine._core",
    "load_ops": ".engine._library",
    "Conversation": ".generation._conversation",
    "load": ".generation._load",
    "Model": ".generation._model",
    "Generation": ".generation._results",
    "Token": ".generation._stream",
    "Translation": ".generation._assembly",
    "export": ".layers._export",
    "FasterGenerator": ".layers._faster_generator",
    "accelerate": ".layers._swap",
    "disable_fast_encoder": ".layers._swap",
    "enable_fast_encoder": ".layers._swap",
    "restore": ".layers._swap",
    "FTT5": ".layers.fastertransformer._t5",
    "FTT5Decoding": ".layers.fastertransformer._t5",
    "FTT5Encoder": ".layers.fastertransformer._t5",
    "FTT5DecodingWeight": ".layers.fastertransformer._weights",
    "FTT5EncoderWeight": ".layers.fastertransformer._weights",
    "InferTransformerDecoder": ".layers.paddlenlp._decoder",
    "get_op_cache_config": ".layers.paddlenlp._decoder",
    "infer_transformer_decoder": ".layers.paddlenlp._decoder",
    "transfer_param": ".layers.paddlenlp._decoder",
    "InferTransformerDecoding": ".layers.paddlenlp._decoding",
    "position_encoding_init": ".layers.paddlenlp._embeddings",
    "FasterDecoder": ".layers.paddlenlp._faster_decoder",
    "FasterTransformer": ".layers.paddlenlp._faster_transformer",
    "TransformerGenerator": ".layers.paddlenlp._generator",
    "InferTransformerModel": ".layers.paddlenlp._infer_model",
}

_NO_PADDLE = (
    "paddle_fast needs PaddlePaddle. For a CPU, install paddlepaddle (the extra paddle-fast[cpu]); "
    "for an NVIDIA GPU, paddlepaddle-gpu (the extra paddle-fast[gpu]). Install only one of them."
)

if importlib.util.find_spec("paddle") is None:
    warnings.warn(_NO_PADDLE, stacklevel=2)
_preload_nvidia_wheels()
_watch_loaders()


def _require_paddle() -> None:
    if importlib.util.find_spec("paddle") is None:
        raise ImportError(_NO_PADDLE)


if TYPE_CHECKING:
    from .engine._core import BusyError as BusyError
    from .engine._library import load_ops as load_ops
    from .generation._assembly import Translation as Translation
    from .generation._conversation import Conversation as Conversation
    from .generation._load import load as load
    from .generation._model import Model as Model
    from .generation._results import Generation as Generation
    from .generation._stream import Token as Token
    from .layers._export import export as export
    from .layers._faster_generator import FasterGenerator as FasterGenerator
    from .layers._swap import accelerate as accelerate
    from .layers._swap import disable_fast_encoder as disable_fast_encoder
    from .layers._swap import enable_fast_encoder as enable_fast_encoder
    from .layers._swap import restore as restore
    from .layers.fastertransformer._t5 import FTT5 as FTT5
    from .layers.fastertransformer._t5 import FTT5Decoding as FTT5Decoding
    from .layers.fastertransformer._t5 import FTT5Encoder as FTT5Encoder
    from .layers.fastertransformer._weights import FTT5DecodingWeight as FTT5DecodingWeight
    from .layers.fastertransformer._weights import FTT5EncoderWeight as FTT5EncoderWeight
    from .layers.paddlenlp._decoder import InferTransformerDecoder as InferTransformerDecoder
    from .layers.paddlenlp._decoder import get_op_cache_config as get_op_cache_config
    from .layers.paddlenlp._decoder import infer_transformer_decoder as infer_transformer_decoder
    from .layers.paddlenlp._decoder import transfer_param as transfer_param
    from .layers.paddlenlp._decoding import InferTransformerDecoding as InferTransformerDecoding
    from .layers.paddlenlp._embeddings import position_encoding_init as position_encoding_init
    from .layers.paddlenlp._faster_decoder import FasterDecoder as FasterDecoder
    from .layers.paddlenlp._faster_transformer import FasterTransformer as FasterTransformer
    from .layers.paddlenlp._generator import TransformerGenerator as TransformerGenerator
    from .layers.paddlenlp._infer_model import InferTransformerModel as InferTransformerModel
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _require_paddle()
        globals()[name] = getattr(importlib.import_module(_MODULES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
