"""Made-up wheels of cuDNN and cuBLAS, opened by the names that paddlepaddle-gpu 2.6.2 asks for."""

from ctypes.util import find_library
from pathlib import Path

import paddle
import pytest

from custom_ops import build
from tests.support import ROOT
from tests.support.processes import python

FILES = ["cudnn/lib/libcudnn.so.8", "cublas/lib/libcublas.so.11", "cublas/lib/libcublasLt.so.11"]
GPU_PADDLE_2 = paddle.is_compiled_with_cuda() and paddle.__version__ == "2.6.2"
MAPS = "import paddle_fast; print(open('/proc/self/maps').read())"
VERSIONS = """import ctypes, paddle_fast
for name in ("cudnn", "cublas", "cublasLt"): print(ctypes.CDLL(f"lib{name}.so").cudnnGetVersion())
"""

without_system_libraries = pytest.mark.skipif(
    any(map(find_library, ["cudnn", "cublas", "cublasLt"]))
    or Path("/usr/local/cuda/lib64/libcudnn.so").exists(),
    reason="the system's libraries come before the wheels",
)


def put_library(library, number):
    library.parent.mkdir(parents=True, exist_ok=True)
    source = library.with_name("library.cc")
    source.write_text(f'extern "C" long cudnnGetVersion() {{ return {number}; }}')
    options = ["-shared", f"-Wl,-soname,{library.name}", "-o", str(library)]
    build.run([*build.compiler(), str(source), *options])


@pytest.fixture
def site(tmp_path):
    for number, name in enumerate(FILES, 8901):
        put_library(tmp_path / "nvidia" / name, number)
    for name in ("paddlepaddle_gpu-2.6.2", "nvidia_cudnn_cu11-8.9", "nvidia_cublas_cu11-11.11"):
        (tmp_path / f"{name}.dist-info").mkdir()
    return tmp_path


def run(site, code, **variables):
    return python(code, PYTHONPATH=f"{site}:{ROOT}", **variables)


@without_system_libraries
def test_names_without_a_version_reach_the_wheels(site):
    assert run(site, VERSIONS).stdout.split() == ["8901", "8902", "8903"]


@without_system_libraries
def test_wheels_supply_only_what_the_system_lacks(site):
    put_library(site / "system/libcudnn.so.8", 8907)
    (site / "system/libcudnn.so").symlink_to("libcudnn.so.8")
    found = run(site, VERSIONS, LD_LIBRARY_PATH=str(site / "system"))
    assert found.stdout.split() == ["8907", "8902", "8903"]


def test_cudnn_in_the_default_toolkit_is_kept(site):
    put_library(site / "lib64/libcudnn.so", 8907)
    (site / "nvidia_cudnn_cu11-8.9.dist-info").rename(site / "later")
    code = f"""import os, paddle_fast.engine._nvidia_wheels as wheels
os.rename("{site}/later", "{site}/nvidia_cudnn_cu11-8.9.dist-info")
wheels._SEARCHED["cudnn"][-1] = "{site}/lib64"
wheels.preload_nvidia_wheels()
{MAPS}"""
    assert str(site / "nvidia/cudnn") not in run(site, code).stdout


def test_wheel_for_cuda_12_is_left_alone(site):
    (site / "nvidia_cudnn_cu11-8.9.dist-info").rename(site / "nvidia_cudnn_cu12-8.9.dist-info")
    assert str(site / "nvidia/cudnn") not in run(site, MAPS).stdout


def test_unreadable_folder_on_the_path_is_passed_over(tmp_path):
    (tmp_path / "closed").mkdir(mode=0)
    code = f"""import os, sys, paddle_fast
from custom_ops import toolkit
toolkit._wheels("none")  # Its imports need the present user.
sys.path.insert(0, "{tmp_path}/closed/site")
if os.getuid() == 0: os.setuid(65534)  # Root reads everything.
"""
    for call in ("paddle_fast._preload_nvidia_wheels()", "toolkit._wheels('cu*/bin/nvcc')"):
        run(tmp_path, code + call)


@without_system_libraries
@pytest.mark.skipif(not GPU_PADDLE_2, reason="`make test-paddle2` runs it")
def test_paddle_finds_cudnn(site):
    code = "import paddle, paddle_fast; print(paddle.device.get_cudnn_version())"
    assert run(site, code).stdout == "8901\n"


@pytest.mark.skipif(GPU_PADDLE_2, reason="needs another Paddle")
def test_another_paddle_keeps_its_own_libraries(site):
    (site / "paddlepaddle_gpu-2.6.2.dist-info").rmdir()
    assert "libcudnn" not in run(site, MAPS).stdout


@without_system_libraries
def test_damaged_wheel_does_not_stop_the_import(site):
    (site / "nvidia" / FILES[0]).write_text("")
    assert "reinstall the wheel" in run(site, "import paddle_fast").stderr
