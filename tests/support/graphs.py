"""Runs a layer or an export as a graph: by to_static, jit.load and Paddle Inference."""

import contextlib
import functools
import json

import numpy as np
import paddle
from paddle import inference
from paddle.static import InputSpec

from tests.support.processes import python
from tests.support.stacks import assert_close

SHAPES = [(1, 3), (7, 19), (2, 1)]
IDS = ([None, None], "int64")


def input_spec(specs):
    return [InputSpec(*spec) for spec in specs]


def predictor_for(prefix, optimise, device=None):
    (graph,) = (f"{prefix}{s}" for s in (".json", ".pdmodel") if prefix.with_suffix(s).exists())
    config = inference.Config(graph, f"{prefix}.pdiparams")
    config.switch_ir_optim(optimise)
    config.disable_glog_info()
    kind, _, index = (device or paddle.get_device()).partition(":")
    if kind == "gpu":
        config.enable_use_gpu(64, int(index))
    elif kind != "cpu":
        config.enable_custom_device(kind, int(index))
    return inference.create_predictor(config)


def run_predictor(predictor, *inputs):
    for name, tensor in zip(predictor.get_input_names(), inputs, strict=True):
        predictor.get_input_handle(name).copy_from_cpu(tensor.numpy())
    predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]


def predictor_of(prefix, optimise):
    return functools.partial(run_predictor, predictor_for(prefix, optimise))


def saved_forms(layer, specs, folder):
    paddle.jit.save(layer, str(folder / "model"), input_spec(specs))
    predictors = [predictor_of(folder / "model", optimise) for optimise in (True, False)]
    return [paddle.jit.load(str(folder / "model")), *predictors]


def assert_every_form_equals(layer, specs, make_inputs, folder, eager=None):
    """`make_inputs` is called anew for each run, since some inputs are written in place."""

    def outputs(run):
        inputs = (make_inputs(np.random.default_rng(0), *shape) for shape in SHAPES)
        return [paddle.utils.flatten(run(*one)) for one in inputs]

    layer.eval()
    expected = outputs(eager or layer)
    paddle.jit.to_static(layer, input_spec=input_spec(specs), full_graph=True)
    for form in [layer, *saved_forms(layer, specs, folder)]:
        assert_close(outputs(form), expected)


_DEPLOYED = """
import json, pathlib, sys
sys.modules["paddle_fast"] = None
import numpy as np, paddle
from paddle import inference
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

folder, batches = pathlib.Path(sys.argv[1]), json.load(sys.stdin)
load_op_meta_info_and_register_op(str(folder / "paddle_fast_ops.so"))
layer = paddle.jit.load(str(folder / "model"))
results = [[[t.tolist() for t in layer(*map(paddle.to_tensor, b.values()))] for b in batches]]
(graph,) = (p for p in folder.glob("model.*") if p.suffix in (".json", ".pdmodel"))
for optimise in (True, False):
    config = inference.Config(str(graph), str(folder / "model.pdiparams"))
    config.switch_ir_optim(optimise)
    if paddle.get_device() == "gpu:0":
        config.enable_use_gpu(64, 0)
    elif paddle.get_device() != "cpu":
        config.enable_custom_device("emulated", 0)
    predictor = inference.create_predictor(config)
    results.append([])
    for batch in batches:
        for name, values in batch.items():
            predictor.get_input_handle(name).copy_from_cpu(np.array(values))
        predictor.run()
        outputs = map(predictor.get_output_handle, predictor.get_output_names())
        results[-1].append([output.copy_to_cpu().tolist() for output in outputs])
print(json.dumps(results))
"""


def run_without_the_package(folder, batches):
    """Returns an export's outputs for each batch, under jit.load and under two predictors."""
    done = python(_DEPLOYED, folder, text=json.dumps(batches), cwd="/")
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def static_mode():
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()
