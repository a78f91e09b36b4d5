import re
import sys

import paddle

import paddle_fast as pf
from tests.support import SAMPLES, processes, stacks, tiny
from tests.support.paddlenlp_models import plain_greedy


def run(sample, *arguments):
    return processes.run(sys.executable, SAMPLES / sample, *arguments).stdout


def test_translate_file(tmp_path):
    out, folder = tmp_path / "out", tmp_path / "model"
    settings = {"init_from_params": str(folder), "output_file": str(out), "infer_batch_size": 5}
    settings.update(use_rel_len=True, max_out_len=4)
    tiny.write_folder(folder, n_best=3, pad_factor=4, device="gpu", **settings)
    (folder / "vocab.txt").write_text("\n".join(tiny.WORDS[:-1]))  # pad_factor makes up the last.
    rows = [i for i, row in enumerate(tiny.ROWS) if 59 not in row]
    text = "\r\n".join(tiny.text(tiny.ROWS[i]) for i in rows)
    (tmp_path / "in").write_bytes(text.encode("utf-8-sig"))
    run(
        "translate_file.py",
        *("--config", folder / "transformer.yaml", "--test_file", tmp_path / "in"),
        *("--vocab_file", folder / "vocab.txt", "--unk_token", "<unk>", "--eos_token", "<e>"),
        *("--decoding_lib", "libdecoding_op.so"),
    )
    expected = [
        tiny.text(ids).replace(tiny.WORDS[59], "<unk>")
        for i in rows
        for ids in tiny.HYPOTHESES[i][:3]
    ]
    assert out.read_text("utf-8").splitlines() == expected


def test_translate_file_takes_a_post_norm_run_and_a_data_folder(tmp_path):
    out, settings = tmp_path / "out", {"normalize_before": False, "beam_size": 1, "max_out_len": 5}
    config, vocabulary = tiny.write_run(tmp_path, output_file=str(out), **settings)
    paddle.seed(0)
    model = pf.InferTransformerModel(**tiny.ARGUMENTS, **settings)
    stacks.randomise(model.transformer, 0)
    final = tmp_path / "trained_models/step_final"
    paddle.save(model.state_dict(), str(final / "transformer.pdparams"))
    rows = tiny.ROWS[:3]
    (tmp_path / "test.zh-en.zh").write_text("\n".join(map(tiny.text, rows)), "utf-8")
    flags = "--data_dir", tmp_path, "-s", "zh", "-t", "en", "--without_ft", "--benchmark"
    run("translate_file.py", "--config", config, "--src_vocab", vocabulary, *flags)
    expected = [tiny.text(plain_greedy(model, row, 5)[0]) for row in rows]
    assert out.read_text("utf-8").splitlines() == expected


def test_swap_decoder():
    printed = run("swap_decoder.py", "--width", 64, "--steps", 8)
    assert re.fullmatch(
        r"plain: .*\nswapped: .*x; same tokens: True\nfused: .*x; same tokens: True\n", printed
    )


def test_own_loop():
    assert run("own_loop.py", "--steps", 1) == "The capital of France is Paris\n"


def test_train_and_decode():
    assert int(re.search(r"(\d+) of 100", run("train_and_decode.py"))[1]) >= 95


def test_export_and_predict(tiny_folder, tmp_path):
    run("export_and_predict.py", "export", tiny_folder, tmp_path / "out")
    rows = [" ".join(map(str, row)) for row in tiny.ROWS]
    printed = run("export_and_predict.py", "predict", tmp_path / "out", *rows)
    expected = [" ".join(map(str, row[0])) for row in tiny.HYPOTHESES]
    assert printed.splitlines()[-len(rows) :] == expected
