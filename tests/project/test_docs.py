"""Runs each page's examples in order, in one process and a scratch folder."""

import os
import re
import shutil
import sys

import pytest

from benchmarks.launcher import COMMAND, LOOPBACK
from tests.support import ROOT, processes, tiny

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]

# What a page takes to be the reader's own.
GIVEN = {
    "export.md": f"settings = {tiny.ARGUMENTS | {'max_out_len': 24}}",
    "swap.md": """
import paddle
model = paddle.nn.Transformer(32, 4, 1, 1, 64)
tgt, memory, tgt_mask, memory_mask = paddle.rand([2, 1, 32]), paddle.rand([2, 5, 32]), None, None
""",
}


def examples(page):
    return re.findall(r"^```(python|sh|c)\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)


def as_python(language, code):
    if language == "python":
        return code
    if language == "c":
        compile_and_run = "cc -xc - -Iexported -Lexported -lpaddle_fast_core -Wl,-rpath,exported"
        code = f"{compile_and_run} <<'END'\n{code}END\n./a.out"
    assert not re.search("--nnodes|--master|--ips", code), "fence several machines' lines as text"
    # Continuous integration runs make, and test_install.py runs pip.
    script = re.sub(r"(?m)^(make|pip install) .*", "", code)
    return f"import subprocess; subprocess.run(['bash', '-ec', {script!r}], check=True)"


def test_the_chinese_readme_has_the_first_three_examples():
    def code(page):
        found = (code for language, code in examples(ROOT / page) if language == "python")
        return [re.sub("  # .*", "", each) for each in found]

    assert code("README_zh.md") == code("README.md")[:3]


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    shutil.copyfile(tiny.CHECKPOINT, tmp_path / "transformer.pdparams")
    parts = [GIVEN.get(page.name, ""), *(as_python(*example) for example in examples(page))]
    (tmp_path / "examples.py").write_text("\n".join(parts), "utf-8")
    settings = LOOPBACK | {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}"}
    done = processes.run(sys.executable, "examples.py", cwd=tmp_path, **settings)
    for promised in re.findall(r"(?m)^print\(.*\)  # (.*)", "\n".join(parts)):
        assert promised in done.stdout
