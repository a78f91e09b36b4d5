"""Fetching by name, from a hub on localhost. It needs no torch, so it runs beside any Paddle."""

import json
import re

import pytest

import paddle_fast as pf
from paddle_fast.formats._locate import find_folder
from tests.support import processes
from tests.support.hub import GATE, TOKEN, commit_of, serving

WAYS_ROUND = "did not supply it .*HF_ENDPOINT.*ModelScope's, AI Studio's or PaddleNLP's"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def publish(hub, tmp_path):
    """Puts files on a branch of org/model. A list gives the shards that an index names."""

    def publish(*files, branch="main", config=None, **indexes):
        folder = tmp_path / branch
        texts = {"config.json": json.dumps(config or {"model_type": "llama"})}
        texts |= {file: branch for file in files}
        for form, shards in indexes.items():
            texts |= {shard: branch for shard in shards}
            texts[f"{form}.index.json"] = json.dumps({"weight_map": dict(enumerate(shards))})
        for file, text in texts.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text)
        hub.models.setdefault("org/model", {})[branch] = folder
        return folder

    return publish


@pytest.mark.parametrize("best", range(3))
@pytest.mark.parametrize("sharded", [False, True])
def test_one_form_of_the_weights_is_fetched(hub, publish, best, sharded):
    first, *others = ["model.safetensors", "pytorch_model.bin", "model_state.pdparams"][best:]
    shards = [first.replace(".", f"-0000{n}-of-00002.") for n in (1, 2)]
    texts = ["tokenizer.json", "spm.model", "source.spm", "vocab.txt", "merges.txt"]
    texts += ["chat_template.json", "qwen.tiktoken", "generation_config.json"]
    spare = [*others, "README.md", "tf_model.h5", "onnx/spm.model", "consolidated.safetensors"]
    folder = publish(*texts, *spare, *[first][sharded:], **{first: shards} if sharded else {})
    with (folder / "weights.model").open("wb") as large:
        large.truncate(1 << 30)
    weights = [f"{first}.index.json", *shards] if sharded else [first]
    fetched = sorted(path.name for path in find_folder("org/model").iterdir())
    assert fetched == sorted(hub.downloads) == sorted(["config.json", *texts, *weights])


def test_weights_that_the_config_names(hub, publish):
    publish("model.safetensors", "a.safetensors", config={"transformers_weights": "a.safetensors"})
    find_folder("org/model")
    assert hub.downloads == ["config.json", "a.safetensors"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "model_type in .* is 'bert'"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_refusal_comes_before_the_weights(hub, publish, config, message):
    publish("model.safetensors", "tokenizer.json", config=config)
    with pytest.raises(ValueError, match=message):
        pf.load("org/model")
    assert hub.downloads == ["config.json"]


def test_missing_files_are_named(hub, publish):
    folder = publish("model.gguf")
    with pytest.raises(FileNotFoundError, match=r"on the hub has no weights.*model\.safetensors"):
        pf.load("org/model")
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"on the hub has no config\.json"):
        pf.load("org/model")


def test_revisions_also_load_offline(hub, publish):
    publish("model.safetensors")
    old = commit_of(publish("model.safetensors", branch="old"))
    with pytest.raises(FileNotFoundError, match="revision is 'new', but 'org/model' has no such"):
        pf.load("org/model", revision="new")
    for _ in ("online", "offline"):
        for revision, expected in [(None, "main"), ("old", "old"), (old, "old")]:
            assert (
                find_folder("org/model", revision) / "model.safetensors"
            ).read_text() == expected
        hub.stop()
    assert hub.downloads.count("model.safetensors") == 2


def test_revision_needs_the_hub(tmp_path):
    with pytest.raises(ValueError, match=r"revision is 'main', but .* is local"):
        pf.load(tmp_path, revision="main")
    with pytest.raises(TypeError, match="revision is 3; it must be a string"):
        pf.load(tmp_path, revision=3)


def test_gated_model(hub, publish, monkeypatch):
    publish("model.safetensors")
    hub.gated.add("org/model")
    with pytest.raises(PermissionError, match=f"gated .*{GATE}.*hf auth login.*HF_TOKEN"):
        pf.load("org/model")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert (find_folder("org/model") / "model.safetensors").exists()


def test_unknown_name(hub):
    with pytest.raises(FileNotFoundError, match=r"no folder 'org/absent', and the hub .* private"):
        pf.load("org/absent")


@pytest.mark.parametrize("name", ["checkpoints/best", "./x", "../x", "/x/y", "a/b/c", "my model"])
def test_missing_path_is_called_that(hub, tmp_path, monkeypatch, name):
    (tmp_path / "checkpoints").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"the model folder {name} does not exist"):
        pf.load(name)


def test_unreachable_hub(hub, publish):
    publish("tokenizer.json", **{"model.safetensors": ["a.safetensors", "b.safetensors"]})
    hub.broken.add("b.safetensors")
    with pytest.raises(FileNotFoundError, match=r"out of order.*HF_ENDPOINT"):
        pf.load("org/model")
    hub.stop()
    for name in ("org/model", "org/other"):  # The cache has a part of the first.
        with pytest.raises(FileNotFoundError, match=WAYS_ROUND):
            pf.load(name)


def test_one_bar_and_no_log_lines(hub, publish):
    publish("tokenizer.json", **{"model.safetensors": ["a.safetensors", "b.safetensors"]})
    code = """if True:
        import logging, sys
        from paddle_fast.formats._locate import find_folder
        logging.basicConfig(level=logging.INFO, force=True)
        for _ in range(2):
            print("<", end="", file=sys.stderr)
            find_folder("org/model")
            print(">", end="", file=sys.stderr)
        from huggingface_hub.utils import are_progress_bars_disabled
        assert not are_progress_bars_disabled("huggingface_hub.http_get")
    """
    done = processes.python(code)
    first, second = re.search(r"(?s)<(.*)><(.*)>", done.stderr).groups()
    drawings = first.strip().splitlines()  # Each carriage return has become a line's end.
    assert all(drawing.startswith("org/model: ") for drawing in drawings), first
    assert " 0%" in drawings[0] and "100%" in drawings[-1]
    assert second == done.stdout == ""
