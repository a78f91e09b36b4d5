"""What can be shown about the GPU path without a GPU."""

import ctypes
import shutil

import paddle
import pytest

import paddle_fast as pf
from custom_ops import build
from paddle_fast.engine import _core, _library
from tests.support import tiny


@pytest.mark.skipif(
    not (paddle.is_compiled_with_cuda() and shutil.which("nvcc")),
    reason="needs paddlepaddle-gpu and nvcc; `make test-paddle2` runs it",
)
def test_gpu_ops_build_link_and_load(tiny_folder):
    assert _core.describe()["cuda"] == "1"
    library = _library.build()
    # phi::GPUContext::stream() is a weak symbol, so no linker would miss it.
    stream = "_ZNK3phi10GPUContext6streamEv"
    assert stream.encode() in library.read_bytes() and hasattr(ctypes.CDLL(library), stream)
    # This Paddle's DenseTensor is larger than its headers show, so a constructor would overflow.
    assert b"_ZN3phi11DenseTensorC" not in library.read_bytes()
    model = pf.load(tiny_folder, device="cpu")
    assert _library._registered.read_bytes() == library.read_bytes()
    expected = [tiny.until_eos(row[0]) for row in tiny.HYPOTHESES]
    assert [row[0] for row in model.generate(tiny.ROWS).sequences] == expected


def test_core_without_cuda_given_a_gpu_names_the_cause(tmp_path):
    build.link(build.cpu_units(with_cuda=False), tmp_path / "libcpu_only.so", [])
    library = ctypes.CDLL(str(tmp_path / "libcpu_only.so"))
    with pytest.raises(ValueError, match=r"on gpu:1, but .* built without CUDA"):
        _core.Call(model=b"", request=b"generate", device=1).run(library, "pf_generate")
