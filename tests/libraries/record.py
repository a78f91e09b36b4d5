"""Writes tests/data/libraries: the live library's folders, with what its `generate` gives.

Run it as a module with each library on the path, as `make test-paddlenlp` has them.
"""

import json
import shutil

from tests.libraries import models as m
from tests.libraries.library import IS_PADDLEFORMERS, IS_PADDLENLP_2
from tests.support.recorded import FOLDER

if IS_PADDLEFORMERS:
    WRITER, CHOSEN = "formers", {"llama": "pdparams", "ernie": "default"}
    CHOSEN["ernie-untied"] = "torch layout"
elif IS_PADDLENLP_2:
    WRITER, CHOSEN = "nlp2", dict.fromkeys(["t5", "pegasus", "unimo", "llama"], "default")
else:
    WRITER, CHOSEN = (
        "nlp3",
        dict.fromkeys(["bart", "gpt-fused", "unified-roles", "gemma"], "default"),
    )
    CHOSEN |= dict.fromkeys(["t5-gated", "mbart", "opt-gelu", "llama-square"], "safetensors")
    CHOSEN |= {"qwen2-fused": "pdparams shards", "llama-fused": "safetensors shards"}


def record(case, form):
    folder, model = FOLDER / f"{WRITER}-{case}", m.build(case)
    searches = [(search, *m.expected(case, model, search)) for search in m.SEARCHES]
    inputs = {name: array.tolist() for name, array in m.inputs(case, model).items()}
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(str(folder), **m.FORMS[form])
    (folder / "expected.json").write_text(json.dumps({"inputs": inputs, "searches": searches}))


if __name__ == "__main__":
    for chosen in CHOSEN.items():
        record(*chosen)
