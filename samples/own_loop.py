"""Continues a prompt with a hand-written greedy loop, and prints the text."""

import argparse
from pathlib import Path

import paddle
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import paddle_fast as pf


def greedy(model: pf.Model, prompt: list[int], steps: int) -> list[int]:
    model.setup_caches(batch_size=1, max_seq_len=len(prompt) + steps)
    tokens, input_pos = paddle.to_tensor([prompt]), paddle.arange(len(prompt))
    made = []
    for _ in range(steps):
        logits = model(tokens, input_pos=input_pos)  # [1, tokens in this call, vocabulary]
        tokens, input_pos = logits[:, -1:].argmax(-1), input_pos[-1:] + 1
        made.append(tokens.item())
    return made


def read_tokenizer(name: str) -> Tokenizer:
    file = Path(name, "tokenizer.json")
    definition = file if file.exists() else Path(hf_hub_download(name, file.name))
    tokenizer = Tokenizer.from_str(definition.read_text("utf-8"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args()
    model, tokenizer = pf.load(arguments.model), read_tokenizer(arguments.model)
    made = greedy(model, tokenizer.encode(arguments.prompt).ids, arguments.steps)
    print(arguments.prompt + tokenizer.decode(made))


if __name__ == "__main__":
    main()
