"""Translates a file as PaddleNLP's predict.py does, from the same YAML and with the same flags.

    python samples/translate_file.py --config configs/transformer.base.yaml --test_file test.en \
        --vocab_file vocab.txt --bos_token "<s>" --eos_token "<e>" --unk_token "<unk>"

The text is split into BPE pieces already, and stays so. Each line gives `n_best` lines.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import yaml

import paddle_fast as pf
from paddle_fast.cli._input import read_lines
from paddle_fast.cli._output import open_output

# The flags that outrank a setting of the model, by their types.
SETTINGS = {
    str: "vocab_file src_vocab trg_vocab bos_token eos_token unk_token pad_token init_from_params "
    "decoding_strategy",
    int: "beam_size n_best topk",
    float: "topp diversity_rate",
}


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--config", type=Path, default="configs/transformer.big.yaml")
    add("--test_file", type=Path, nargs="+", help="the source, then perhaps a reference")
    add("--data_dir", type=Path, help="holds test.SOURCE-TARGET.SOURCE; --test_file outranks it")
    add("-s", "--src_lang")
    add("-t", "--trg_lang")
    add("--output_file")
    add("--batch_size", type=int, dest="infer_batch_size")
    for kind, names in SETTINGS.items():
        for name in names.split():
            add(f"--{name}", type=kind)
    add("--device", help="cpu or gpu; default: a GPU if Paddle has one")
    add("--use_fp16_decoding", action="store_true")
    add("--decoding_lib", help="an op library from `paddle-fast build`")
    add("--without_ft", action="store_true", help="only makes beam search v1 ignore use_rel_len")
    add("--benchmark", action="store_true", help="accepted; the translations are the same")
    flags = parser.parse_args()
    if not (flags.test_file or flags.data_dir):
        parser.error("give --test_file, or --data_dir with -s and -t")
    if len(flags.test_file or []) > 2:
        parser.error("--test_file takes the source, and at most a reference, which is not read")
    if flags.vocab_file:  # As in predict.py.
        flags.src_vocab = flags.trg_vocab = None
    return flags


def main() -> None:
    flags = read_flags()
    stored = yaml.safe_load(flags.config.read_text("utf-8-sig"))

    def setting(name: str, default: Any) -> Any:
        values = getattr(flags, name, None), stored.get(name), default
        return next(value for value in values if value not in (None, "None"))

    if (size := setting("infer_batch_size", 8)) < 1:
        raise SystemExit(f"the batch size is {size}; it must be at least 1")
    if not flags.without_ft:  # predict.py then makes a fused class, in which use_rel_len acts.
        version = setting("beam_search_version", "v1")
        strategy = "beam_search" if version == "v1" else f"beam_search_{version}"
        flags.decoding_strategy = setting("decoding_strategy", strategy)
    try:
        pf.load_ops(flags.decoding_lib)
    except RuntimeError as error:  # Scripts still name PaddleNLP's own library.
        warnings.warn(f"{error}; building one instead", stacklevel=1)
    settings = {name: getattr(flags, name) for name in " ".join(SETTINGS.values()).split()}
    precision = "float16" if flags.use_fp16_decoding else "auto"
    model = pf.load(flags.config, precision, flags.device, **settings)

    source, target = setting("src_lang", "en"), setting("trg_lang", "de")
    path = (flags.test_file or [flags.data_dir / f"test.{source}-{target}.{source}"])[0]
    lines = read_lines(path, "utf-8")
    with open_output(Path(setting("output_file", "predict.txt"))) as write:
        # In the file's order, since use_rel_len counts from the longest line of a batch.
        for first in range(0, len(lines), size):
            for best in model.generate(lines[first : first + size]).texts or []:
                write("".join(f"{line}\n" for line in best))


if __name__ == "__main__":
    main()
