"""Outliers, huge activations and NaN, through a loaded model at every precision."""

import numpy as np
import pytest
import torch

import paddle_fast as pf
from tests.support import decoders
from tests.support.encoder_decoders import save_t5
from tests.support.hugging_face import target_scores

SOURCE, TARGET = [5, 9, 3, 20, 1], list(range(2, 30))
PRECISIONS = ["float32", "float16", "bfloat16", "int8"]


def on_the_grid(model):
    """Gives it matrices that every precision holds exactly, also times a power of two."""
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.copy_((256 * weight).round().clamp(-127, 127) / 256)
            weight[:, ::64] = 127 / 256
    return model


def assert_same_scores(theirs, folder):
    """What is left is the arithmetic: float32's, and int8's rounding of its inputs."""
    theirs.save_pretrained(folder)
    expected = target_scores(theirs, SOURCE, TARGET)
    for precision in PRECISIONS:
        (found,) = pf.load(folder, precision).score([SOURCE], [TARGET])
        bound = 3e-2 if precision == "int8" else 1e-4
        np.testing.assert_allclose(found, expected, 0, bound, err_msg=precision)


@torch.no_grad()
def test_one_channel_128_times_the_rest_and_one_all_zero(tmp_path):
    theirs = on_the_grid(decoders.save("llama", tmp_path / "plain"))
    for layer in theirs.model.layers:
        layer.mlp.up_proj.weight[3] *= 128
        layer.mlp.up_proj.weight[4] = 0
        layer.mlp.down_proj.weight[1:, 3] = 0  # So it does not drown the other channels.
    assert_same_scores(theirs, tmp_path / "outliers")


@torch.no_grad()
def test_activations_above_65504(tmp_path):
    theirs, largest = on_the_grid(save_t5(tmp_path / "plain")), []
    for stack in (theirs.encoder, theirs.decoder):
        last = stack.block[-1].layer[-1].DenseReluDense
        last.wi.weight *= 2**16
        last.wo.register_forward_pre_hook(lambda _, given: largest.append(given[0].max()))
    assert_same_scores(theirs, tmp_path / "huge")
    assert min(largest) > 65_504


@pytest.mark.parametrize("precision", [*PRECISIONS, "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_never_comes_back_as_tokens(tmp_path, value, precision):
    theirs = decoders.save("gemma2", tmp_path)  # Its soft caps must not hide anything.
    theirs.model.layers[0].self_attn.k_proj.weight.data[2, 3] = value
    theirs.save_pretrained(tmp_path)
    model = pf.load(tmp_path, precision)
    for call in [
        lambda: model.generate(SOURCE),
        lambda: model.generate(SOURCE, num_beams=3),
        lambda: model.generate(SOURCE, do_sample=True, top_p=0.9),
        lambda: next(model.stream(SOURCE)),
        lambda: model.score([SOURCE], [TARGET]),
    ]:
        with pytest.raises(FloatingPointError, match="NaN"):
            call()
