"""One model across several processes. Start it with Paddle's launcher:

python -m paddle.distributed.launch --nproc_per_node 2 samples/split_model.py --tensor 2
"""

import argparse

import paddle.distributed as dist

import paddle_fast as pf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="translate English to German: Good morning.")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--tensor", type=int, default=1, help="ranks that share each layer")
    parser.add_argument("--pipeline", type=int, default=1, help="stages that share the layers")
    arguments = parser.parse_args()

    # Every rank makes the same calls, and gets the whole result.
    model = pf.load(
        arguments.model, tensor_parallel=arguments.tensor, pipeline_parallel=arguments.pipeline
    )
    result = model.generate(arguments.text, num_beams=4)
    if dist.get_rank() == 0:
        print(result.texts[0][0] if result.texts else result.sequences[0][0])


if __name__ == "__main__":
    main()
