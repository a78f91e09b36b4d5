"""Exports a model, and runs the folder with Paddle Inference.

    python samples/export_and_predict.py export google-t5/t5-small exported
    python samples/export_and_predict.py predict exported "13959 1566 12 2968 10 8774 1"

`predict` takes rows of token ids, and needs only Paddle: paddle_fast need not be installed. It
runs the folder's op library, which is native code, so give it a folder that you trust.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import paddle
from paddle import inference
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op


def export(model: str, folder: Path) -> None:
    import paddle_fast as pf

    pf.export(pf.load(model), folder, num_beams=4)


def make_predictor(folder: Path) -> inference.Predictor:
    # The op library fits one build of Paddle, and this message can name it.
    built_for = json.loads((folder / "paddle_fast.json").read_text())["paddle_build"]
    kind = f"cuda{paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "cpu"
    if built_for != f"{paddle.version.full_version}-{kind}-{paddle.version.commit[:12]}":
        raise SystemExit(f"{folder} is for Paddle {built_for}; export it again under this one")
    load_op_meta_info_and_register_op(str(folder.absolute() / "paddle_fast_ops.so"))

    (graph,) = (path for path in folder.glob("model.*") if path.suffix in (".json", ".pdmodel"))
    config = inference.Config(str(graph), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    if paddle.get_device() != "cpu":
        config.enable_use_gpu(256, 0)
    return inference.create_predictor(config)


def predict(folder: Path, rows: list[list[int]]) -> None:
    predictor = make_predictor(folder)
    input_ids, attention_mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for i, row in enumerate(rows):
        input_ids[i, : len(row)], attention_mask[i, : len(row)] = row, 1
    predictor.get_input_handle("input_ids").copy_from_cpu(input_ids)
    predictor.get_input_handle("attention_mask").copy_from_cpu(attention_mask)
    predictor.run()
    ids, lengths, _ = (
        predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()
    )
    for best, length in zip(ids[:, 0], lengths[:, 0], strict=True):
        print(*best[:length])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    exporting, predicting = map(commands.add_parser, ["export", "predict"])
    exporting.add_argument("model")
    exporting.add_argument("folder", type=Path)
    predicting.add_argument("folder", type=Path)
    predicting.add_argument("rows", nargs="+", type=lambda text: list(map(int, text.split())))
    arguments = parser.parse_args()
    if arguments.command == "export":
        export(arguments.model, arguments.folder)
    else:
        predict(arguments.folder, arguments.rows)


if __name__ == "__main__":
    main()
