"""Made-up toolkits, with the folders and nvcc settings of real ones."""

import sys
import sysconfig
from pathlib import Path

import pytest

from custom_ops import build, toolkit
from paddle_fast.engine import _core

# Like the real one, it has its settings only when it is called in its own folder.
NVCC = """#!/bin/sh
case "$*" in
--version) echo 'Cuda compilation tools, release {version}, V{version}.1'; exit;;
--list-gpu-arch) echo compute_75 compute_80 compute_90; exit;;
*"-ccbin {refused} "*) echo 'host_config.h:143:2: error: unsupported GNU version!' >&2; exit 1;;
*" -c "*) printf 'In file included\\nrows.cu(7): error: no such type\\n1 error\\n' >&2; exit 1;;
esac
echo "#\\$ _HERE_=${{0%/*}}" >&2
if [ "$0" = '{path}' ]; then printf '#$ %s\\n' {settings} >&2; fi
"""


def put(folder, *names, text=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


def put_nvcc(folder, settings, version="12.4", refused="none"):
    quoted = " ".join(f"'{line}'" for line in settings)
    fields = {"version": version, "refused": refused, "settings": quoted}
    put(folder, "nvcc", text=NVCC.format(path=folder / "nvcc", **fields))


def put_parts(headers, libraries, major=12):
    put(headers, "cuda_runtime.h", "cublas_v2.h")
    put(libraries, "libcudart_static.a", f"libcublas.so.{major}")


def conda(home, **nvcc):
    """NVIDIA's installer has these folders too."""
    top = home / "bin/../targets/x86_64-linux"
    settings = [f'INCLUDES="-I{top}/include" ', f'LIBRARIES= "-L{top}/lib/stubs" "-L{top}/lib"']
    put_nvcc(home / "bin", settings, **nvcc)
    put_parts(top / "include", top / "lib")
    (top / "bin").mkdir()
    (top / "bin/nvcc").symlink_to("../../../bin/nvcc")
    return top.resolve()


def debian(usr, **nvcc):
    libraries, own = usr / "lib/x86_64-linux-gnu", usr / "lib/nvidia-cuda-toolkit/bin"
    put_nvcc(own, [f"LIBRARIES=  -L{libraries}/stubs -L{libraries}"], **nvcc)
    put(usr / "bin", "nvcc", text=f'#!/bin/sh\nexec {own}/nvcc "$@"')
    put_parts(usr / "include", libraries)
    return libraries


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """Its PATH is usr/bin, and its packages are in site."""
    monkeypatch.setattr(build, "instruction_sets", lambda: {"portable": []})
    monkeypatch.setattr(toolkit, "DEFAULT_HOME", tmp_path / "default")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "site"))
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not Path(p, "nvidia").exists()])
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "nowhere"))
    for name in ("CXX", "PADDLE_FAST_CUDA", "PADDLE_FAST_CUDA_ARCHS"):
        monkeypatch.delenv(name, raising=False)


def named_headers(found):
    """The folders that g++ is told of when it compiles the back end."""
    words = {word for unit in build.cuda_units(found) for word in unit.command}
    return {Path(word.removeprefix("-isystem")) for word in words if word.startswith("-isystem")}


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PATH", "env/bin"), ("CUDA_HOME", "env"), ("CUDA_HOME", "env/targets/x86_64-linux")],
)
def test_conda(variable, value, tmp_path, monkeypatch):
    top = conda(tmp_path / "env")
    monkeypatch.setenv(variable, str(tmp_path / value))
    found = toolkit.find_toolkit()
    assert found.nvcc == str(tmp_path / "env/bin/nvcc")
    assert named_headers(found) == {top / "include"}
    assert (found.libraries, found.cublas) == (top / "lib", top / "lib/libcublas.so.12")


def test_debian_names_no_system_folder(tmp_path):
    libraries = debian(tmp_path / "usr")
    found = toolkit.find_toolkit()
    assert named_headers(found) == set()
    assert (found.libraries, found.cublas) == (libraries, libraries / "libcublas.so.12")


def test_wheels_need_no_variable(tmp_path):
    top = tmp_path / "site/nvidia/cu13"
    settings = [f'INCLUDES="-I{top}//include"', f'LIBRARIES= "-L{top}//lib64"']
    settings.append(f'SYSTEM_INCLUDES="-isystem" "{top}//include/cccl"')
    put_nvcc(top / "bin", settings, "13.0")
    put_parts(top / "include", top / "lib", 13)
    found = toolkit.find_toolkit()
    assert named_headers(found) == {top / "include", top / "include/cccl"}
    assert found.libraries == top / "lib"


def test_cublas_from_its_wheel(tmp_path):
    top, wheel = conda(tmp_path / "default"), tmp_path / "site/nvidia/cublas"
    (top / "include/cublas_v2.h").unlink()
    with pytest.raises(toolkit.NoToolkit, match="pip install nvidia-cublas-cu12"):
        toolkit.find_toolkit()
    put_parts(wheel / "include", wheel / "lib")
    found = toolkit.find_toolkit()
    assert named_headers(found) == {top / "include", wheel / "include"}
    assert found.cublas == wheel / "lib/libcublas.so.12"


def test_cuda_11_is_too_old_and_hides_no_later_one(tmp_path):
    debian(tmp_path / "usr", version="11.8")
    with pytest.raises(toolkit.NoToolkit, match=r"CUDA 11\.8, which is too old; .*conda install"):
        toolkit.find_toolkit()
    conda(tmp_path / "default")
    assert toolkit.find_toolkit().version == "12.4"


@pytest.mark.parametrize("older", ["usr/bin/g++-12", "default/bin/x86_64-conda-linux-gnu-g++"])
def test_compiler_that_is_too_new(older, tmp_path):
    conda(tmp_path / "default", refused="g++")
    with pytest.raises(toolkit.NoToolkit, match=r"unsupported GNU version.*install a g\+\+"):
        toolkit.find_toolkit()
    put((tmp_path / older).parent, Path(older).name)
    command = build.cuda_units(toolkit.find_toolkit())[0].command
    assert command[command.index("-ccbin") + 1] == str(tmp_path / older)


@pytest.mark.parametrize(
    ("version", "reason"),
    [("11.8", "11.8, which is too old"), ("12.4", "compile (rows.cu(7): error: no such type)")],
)
def test_build_remembers_why_it_has_no_cuda(version, reason, tmp_path, monkeypatch):
    conda(tmp_path / "default", version=version)
    monkeypatch.setattr(build, "cpu_units", lambda with_cuda: [])
    monkeypatch.setattr(build, "cuda_sources", lambda: [build.SOURCES / "cuda/rows.cu"])
    monkeypatch.setattr(build, "link", lambda units, *_: build.compile_all(units))
    monkeypatch.setattr(build, "link_aliases", lambda folder: None)
    monkeypatch.setattr(build, "OBJECTS", tmp_path)
    monkeypatch.setattr(_core, "NATIVE", tmp_path)
    build.build(tmp_path)
    message = _core.why_no_cuda()
    assert reason in message and "pip install" in message and 'device="cpu"' in message
