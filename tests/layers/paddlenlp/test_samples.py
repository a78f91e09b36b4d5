"""The Transformer samples of the installed PaddleNLP, with our import, device and sizes."""

import sys
import types
import zlib  # noqa: F401  (PaddleNLP crashes unless it is loaded first)
from pathlib import Path

import paddle
import pytest
import yaml

from tests.support import tiny

SAMPLES = Path(pytest.importorskip("paddlenlp").__path__[0], "ops/fast_transformer/sample")
SIZES = {
    **{name: tiny.ARGUMENTS[name] for name in tiny.ARGUMENTS if name != "max_length"},
    **{"n_layer": 2, "max_length": 8, "max_out_len": 8, "infer_batch_size": 2},
}


class AttrDict(dict):
    """The package of that name does not import on Python 3.10 and later."""

    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def replaced(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("decoder", []),
        ("decoder", ["--use_fp16_decoder"]),
        ("encoder_decoder", []),
        ("encoder_decoder", ["--use_fp16_decoder"]),
        ("decoding", []),
        ("decoding", ["--use_fp16_decoding"]),
        ("encoder_decoding", []),
        ("encoder_decoding", ["--enable_fast_encoder", "--use_fp16_encoder"]),
    ],
    ids=str,
)
def test_sample_runs(name, flags, tmp_path, monkeypatch):
    code = (SAMPLES / f"{name}_sample.py").read_text()
    code = replaced(code, "from paddlenlp.ops import", "from paddle_fast import")
    if paddle.get_device() == "cpu":
        code = replaced(code, 'place = "gpu"', 'place = "cpu"')
        monkeypatch.setattr(paddle.device.cuda, "synchronize", lambda *place: None)
    config = SAMPLES / "config" / f"{name.removeprefix('encoder_')}.sample.yaml"
    settings = yaml.safe_load(config.read_text())
    settings.update({key: value for key, value in SIZES.items() if key in settings})
    (tmp_path / "sizes.yaml").write_text(yaml.safe_dump(settings))
    if folder := settings.get("init_from_params"):
        tiny.write_folder(tmp_path / folder)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "attrdict", types.SimpleNamespace(AttrDict=AttrDict))
    monkeypatch.setattr(sys, "argv", [name, "--config", "sizes.yaml", *flags])
    logged = []
    monkeypatch.setattr("paddlenlp.utils.log.logger.info", logged.append)
    exec(compile(code, name, "exec"), {"__name__": "__main__"})
    assert logged[-1].startswith("Average test time")
