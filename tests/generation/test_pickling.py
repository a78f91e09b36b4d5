import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import paddle_fast as pf
from tests.support import tiny


def work(models, chat):
    words, llama = models
    step = llama([[7]], input_pos=[2]).numpy().tolist()
    return words.generate("w7 w9"), chat.generate("is", max_new_tokens=3), step


def test_models_work_in_a_spawned_worker(tiny_folder, tmp_path):
    from tests.support import decoders  # The worker imports this file, and needs no torch.
    from tests.support import text_folders as t

    theirs = t.save_chat_model(tmp_path)
    models = pf.load(tiny_folder, "bfloat16"), pf.load(tmp_path)
    chat = models[1].conversation()
    chat.generate("the house", max_new_tokens=3, stop_strings=".")
    models[1].setup_caches(1, max_seq_len=4)
    models[1]([[5, 6]], input_pos=[0, 1])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(work, models, chat).result()
    assert found == work(models, chat)
    np.testing.assert_allclose(found[2], decoders.logits(theirs, [[5, 6, 7]])[:, 2:], atol=1e-4)


def test_eight_bit_weights(tiny_folder):
    model = pf.load(tiny_folder, "int8")
    assert pickle.loads(pickle.dumps(model)).generate(tiny.ROWS) == model.generate(tiny.ROWS)
