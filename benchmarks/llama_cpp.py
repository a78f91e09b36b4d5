"""llama.cpp through its C interface, with its own converter and quantiser.

This runs in the peers' environment. The Makefile builds the library for this processor.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

SOURCES = Path("build/llama.cpp").resolve()
sys.path.append(str(SOURCES))
os.environ["LLAMA_CPP_LIB_PATH"] = str(SOURCES / "native/bin")

import llama_cpp as llama  # noqa: E402

NAME = f"llama.cpp of llama-cpp-python {llama.__version__}"
_GGML_TYPES = {"F32": 0, "F16": 1, "BF16": 30}

# Its log takes hundreds of lines for a model, and every failure also shows in a return value.
_QUIET = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(_QUIET, None)
llama.llama_backend_init()


def _converted(folder: Path, name: str, weights: str) -> Path:
    """Returns the model's file with weights of this type, which is made on first use."""
    path = Path("build", f"{name}-{weights}.gguf")
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if weights == "BF16":
        converter = SOURCES / "vendor/llama.cpp/convert_hf_to_gguf.py"
        command = [sys.executable, converter, folder, "--outtype", "bf16", "--outfile", partial]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"llama.cpp cannot convert {folder}:\n{done.stderr}")
    else:
        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weights}")
        source = _converted(folder, name, "BF16")
        if llama.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp cannot quantise {source} to {weights}")
    return partial.rename(path)


class Decoder:
    def __init__(
        self,
        folder: str,
        name: str,
        threads: int,
        weights: str,
        flash_attention: bool = True,
        cache: str = "F16",
        unified: bool = False,
    ) -> None:
        """`unified` keeps all rows in one cache. Weights are repacked, as by default."""
        path = _converted(Path(folder), name, weights)
        self._model = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._options = options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        options.type_k = options.type_v = _GGML_TYPES[cache]
        options.kv_unified = unified
        self._context: Any = None
        self._batch: Any = None
        self._size = 0, 0

    def weight_bytes(self) -> int:
        return llama.llama_model_size(self._model)

    def _start(self, rows: int, length: int) -> None:
        """Empties the cache, and makes a new one if its size must change."""
        if self._size != (rows, length):
            if self._context:
                llama.llama_free(self._context)
                llama.llama_batch_free(self._batch)
            self._options.n_seq_max = rows
            self._options.n_ctx = self._options.n_batch = rows * length
            self._context = llama.llama_init_from_model(self._model, self._options)
            if not self._context:
                raise RuntimeError(f"llama.cpp cannot reserve {rows} rows of {length} tokens")
            self._batch = llama.llama_batch_init(rows * length, 0, 1)
            self._size = rows, length
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def _logits(self, rows: list[list[int]], position: int, outputs: int = 1) -> np.ndarray:
        """Appends tokens to each row, and returns the logits of each row's last `outputs`."""
        batch, i = self._batch, 0
        for row, ids in enumerate(rows):
            for offset, token in enumerate(ids):
                batch.token[i], batch.pos[i] = token, position + offset
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
                batch.logits[i] = offset >= len(ids) - outputs
                i += 1
        batch.n_tokens = i
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = len(rows) * outputs, self._vocabulary
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)

    def stream(self, prompts: list[list[int]], steps: int) -> Iterator[list[int]]:
        """The cache is made at once, so that it does not count in the first step's time."""
        self._start(len(prompts), len(prompts[0]) + steps)
        return self._steps(prompts, steps)

    def _steps(self, prompts: list[list[int]], steps: int) -> Iterator[list[int]]:
        position = 0
        for _ in range(steps):
            tokens = self._logits(prompts, position).argmax(1).tolist()
            position, prompts = position + len(prompts[0]), [[token] for token in tokens]
            yield tokens

    def log_probabilities(self, ids: list[int]) -> list[float]:
        self._start(1, len(ids))
        logits = self._logits([ids[:-1]], 0, len(ids) - 1).astype(np.float64)
        logits -= logits.max(1, keepdims=True)
        return (logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1))).tolist()
