"""Continues a prompt with a hand-written greedy loop, and prints the text."""

import argparse

import paddle

import paddle_fast as pf


def greedy(model: pf.Model, prompt: list[int], steps: int) -> list[int]:
    model.setup_caches(batch_size=1, max_seq_len=len(prompt) + steps)
    tokens, input_pos = paddle.to_tensor([prompt]), paddle.arange(len(prompt))
    made = []
    for _ in range(steps):
        logits = model(tokens, input_pos=input_pos)  # [1, tokens in this call, vocabulary]
        tokens, input_pos = logits[:, -1:].argmax(-1), input_pos[-1:] + 1
        made.append(tokens.numpy().item())
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args()
    model = pf.load(arguments.model)
    prompt = model.encode(arguments.prompt, add_special_tokens=True)
    print(model.decode(prompt + greedy(model, prompt, arguments.steps)))


if __name__ == "__main__":
    main()
