"""Translates a file as PaddleNLP's predict.py does, from the same YAML and with the same flags.

    python samples/translate_file.py --config transformer.yaml --test_file test.en \
        --vocab_file vocab.txt --bos_token "<s>" --eos_token "<e>" --unk_token "<unk>"

The text is split into BPE pieces already, and stays so. Each line gives `n_best` lines.
"""

import argparse
import itertools
from pathlib import Path

import paddle
import yaml

import paddle_fast as pf

# For the keys that the YAML leaves out.
DEFAULTS = {
    **{"max_length": 256, "d_model": 512, "d_inner_hid": 2048, "n_head": 8, "n_layer": 6},
    **{"dropout": 0.1, "weight_sharing": True, "bos_idx": 0, "eos_idx": 1, "unk_idx": 2},
    **{"beam_search_version": "v1", "beam_size": 4, "max_out_len": 256, "n_best": 1},
    **{"use_rel_len": False, "alpha": 0.6, "diversity_rate": 0.0, "topk": 1, "topp": 0.0},
    **{"infer_batch_size": 8, "pad_factor": 8, "output_file": "predict.txt"},
}
TOKENS = ("bos", "eos", "unk", "pad")


def read_settings() -> argparse.Namespace:
    """A flag wins over the YAML's key of the same name."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--config", required=True, type=Path)
    add("--test_file", required=True)
    for name in ("vocab_file", "src_vocab", "trg_vocab", "output_file", "decoding_lib"):
        add(f"--{name}")
    for name in TOKENS:
        add(f"--{name}_token")
    add("--init_from_params", help="the folder of transformer.pdparams; default: the YAML's")
    add("--decoding_strategy")
    for name in ("beam_size", "n_best", "topk"):
        add(f"--{name}", type=int)
    add("--batch_size", type=int, dest="infer_batch_size")
    add("--topp", type=float)
    add("--diversity_rate", type=float)
    add("--use_fp16_decoding", action="store_true", default=None)
    add("--without_ft", action="store_true", help="accepted; the translations are the same")
    add("--device", choices=["cpu", "gpu"], help="default: a GPU if Paddle has one")
    flags = parser.parse_args()
    stored = yaml.safe_load(flags.config.read_text("utf-8-sig"))
    stored.pop("device", None)  # It names the machine that trained the model.
    s = argparse.Namespace(**vars(flags))
    for source in (DEFAULTS, stored, vars(flags)):
        vars(s).update({key: value for key, value in source.items() if value is not None})
    if not (s.vocab_file or (s.src_vocab and s.trg_vocab)):
        parser.error("give --vocab_file, or --src_vocab and --trg_vocab")
    v2 = s.beam_search_version == "v2"
    s.decoding_strategy = s.decoding_strategy or ("beam_search_v2" if v2 else "beam_search")
    most = s.beam_size if s.decoding_strategy.startswith("beam") else 1
    if not 1 <= s.n_best <= most:
        parser.error(f"n_best is {s.n_best}; this search gives from 1 to {most} translations")
    return s


def read_lines(path: str) -> list[str]:
    with open(path, encoding="utf-8-sig") as file:
        return [line.removesuffix("\n") for line in file]


def make_model(s: argparse.Namespace, vocabularies: list[list[str]]) -> pf.FasterTransformer:
    source_size, target_size = (-(-len(v) // s.pad_factor) * s.pad_factor for v in vocabularies)
    layers = [getattr(s, f"num_{side}_layers", s.n_layer) for side in ("encoder", "decoder")]
    model = pf.FasterTransformer(
        source_size,
        target_size,
        s.max_length + 1,
        layers[0],
        layers[1],
        s.n_head,
        s.d_model,
        s.d_inner_hid,
        s.dropout,
        s.weight_sharing,
        bos_id=s.bos_idx,
        eos_id=s.eos_idx,
        pad_id=s.pad_idx,
        decoding_strategy=s.decoding_strategy,
        beam_size=s.beam_size,
        topk=s.topk,
        topp=s.topp,
        max_out_len=s.max_out_len,
        diversity_rate=s.diversity_rate,
        decoding_lib=s.decoding_lib,
        use_fp16_decoding=bool(s.use_fp16_decoding),
        rel_len=s.use_rel_len,
        alpha=s.alpha,
    )
    model.load(Path(s.init_from_params or s.config.parent, "transformer.pdparams"))
    return model


def main() -> None:
    s = read_settings()
    if s.device:
        paddle.set_device(s.device)
    source, target = (read_lines(path or s.vocab_file) for path in (s.src_vocab, s.trg_vocab))
    ids = {word: index for index, word in enumerate(source)}
    for name in TOKENS:
        if token := getattr(s, f"{name}_token"):
            if token not in ids:
                raise SystemExit(f"--{name}_token is {token!r}, which the vocabulary lacks")
            setattr(s, f"{name}_idx", ids[token])
    s.pad_idx = getattr(s, "pad_idx", s.bos_idx)
    model, words = make_model(s, [source, target]), dict(enumerate(target))

    lines = read_lines(s.test_file)
    rows = [[*(ids.get(word, s.unk_idx) for word in line.split()), s.eos_idx] for line in lines]
    output = []
    for first in range(0, len(rows), s.infer_batch_size):
        batch = rows[first : first + s.infer_batch_size]
        width = max(map(len, batch))
        made = model(paddle.to_tensor([row + [s.pad_idx] * (width - len(row)) for row in batch]))
        beams = made.numpy().reshape(len(made), len(batch), -1).transpose(1, 2, 0)
        for tokens in itertools.chain.from_iterable(beams[:, : s.n_best].tolist()):
            kept = itertools.takewhile(lambda token: token != s.eos_idx, tokens)
            output.append(" ".join(words.get(t, target[s.unk_idx]) for t in kept if t != s.bos_idx))
    Path(s.output_file).write_text("".join(f"{line}\n" for line in output), "utf-8")


if __name__ == "__main__":
    main()
