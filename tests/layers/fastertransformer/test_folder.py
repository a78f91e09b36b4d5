"""FasterTransformer's folders, through `pf.load` and through the weight classes."""

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.base._tensors import to_array
from tests.support.ft_reference import END, T5
from tests.support.reference import log_softmax

SOURCES = [[5, 9, 3, 1], [1], list(range(2, 30))]
SIDES = ["encoder", "decoder"]
SHARED = {"heads": 4, "head_size": 6}
MEGATRON = {**SHARED, "with_bias": True, "absolute": True, "buckets": 40, "activation": "gelu"}
PLAIN = {**SHARED, "q_scaling": 6**-0.5}
EXPERTS = {**MEGATRON, "experts": 3, "moe_k": 1, "moe_layers": (1,)}

# Settings, and whether the names are DeepSpeed's.
FOLDERS = {
    "T5": (PLAIN, False),
    "v1.1": ({**PLAIN, "activation": "gated-gelu", "tied": False, "dtype": np.float16}, False),
    "Megatron": ({**MEGATRON, "layers": 1}, False),
    "adapters": ({**MEGATRON, "adapter": 8, "adapter_position": "post"}, False),
    "DeepSpeed": (MEGATRON, True),
    "experts": (EXPERTS, True),
    "two experts": ({**EXPERTS, "moe_k": 2, "moe_layers": (0, 1)}, True),
}


def assert_greedy(model, reference):
    result = model.generate(SOURCES, max_new_tokens=12)
    for source, (made,), (score,) in zip(SOURCES, result.sequences, result.scores, strict=True):
        steps = log_softmax(reference.decode(reference.encode(source), made)[0])
        assert made == steps.argmax(1).tolist()
        assert len(made) == 12 or made[-1] == END
        assert score == pytest.approx(steps.max(1).sum(), abs=1e-3)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", FOLDERS)
def test_any_tensor_split(name, ranks, tmp_path):
    settings, deepspeed = FOLDERS[name]
    reference = T5(**settings)
    reference.write_folder(tmp_path, ranks, deepspeed)
    for side in SIDES:
        weights = reference.weight_class(side)
        for _ in range(2):  # A second load replaces the first.
            weights.load_from_bin(str(tmp_path), "Megatron-DeepSpeed" if deepspeed else "Megatron")
        for found, expected in zip(weights.w, reference.weight_list(side), strict=True):
            np.testing.assert_array_equal(found.numpy().ravel(), expected.ravel(), strict=True)
    assert_greedy(pf.load(tmp_path, "float32"), reference)


def edit_settings(folder, old, new):
    text = (folder / "config.ini").read_text()
    assert old in text
    (folder / "config.ini").write_text(text.replace(old, new))


def test_what_the_converters_really_write(tmp_path):
    reference = T5(**PLAIN)
    folder = reference.write_folder(tmp_path / "2-gpu", 2)
    reference.weights["decoder"]["words"].T.tofile(folder / "shared.weight.bin")
    (folder / "lm_head.weight.bin").unlink()
    extra = "max_length = 3\nbad_words_ids = None\n_name_or_path = 100% t5\nid2label = {0: 'A'}\n"
    edit_settings(folder, "[decoder]\n", f"[decoder]\n{extra}")
    edit_settings(folder, "= relative", "= 0")
    text = (folder / "config.ini").read_text()
    (folder / "config.ini").write_text(text, "utf-8-sig", newline="\r\n")
    model = pf.load(folder, "float32")
    assert_greedy(model, reference)
    assert len(model.generate([[5]], min_new_tokens=256).sequences[0][0]) == 256
    # transformers 5 keeps the real switch in a key of its own.
    edit_settings(folder, "[decoder]\n", "[decoder]\nscale_decoder_outputs = False\n")
    untied = T5(**PLAIN, tied=False)
    reference.tied, reference.weights["decoder"]["head"] = False, untied.weights["decoder"]["head"]
    with pytest.raises(ValueError, match=r"lacks the weights lm_head\.weight\.bin"):
        pf.load(folder)
    reference.weights["decoder"]["head"].tofile(folder / "lm_head.weight.bin")
    assert_greedy(pf.load(folder, "float32"), reference)

    reference = T5(**MEGATRON)
    folder = reference.write_folder(tmp_path / "DeepSpeed", deepspeed=True)
    edit_settings(folder, "fp32", "fp16")  # Its files are float32 all the same.
    assert_greedy(pf.load(folder, "float32"), reference)


def test_head_that_deepspeeds_names_leave_unused(tmp_path):
    reference = T5(**MEGATRON)
    reference.write_folder(tmp_path, deepspeed=True)
    reference.weights["decoder"]["words"][::-1].tofile(tmp_path / "lm_head.weight.bin")
    with pytest.raises(ValueError, match=r"no use for the weights lm_head\.weight\.bin"):
        reference.weight_class("decoder").load_from_bin(tmp_path, "Megatron-DeepSpeed")


def test_settings_that_the_format_lacks(tmp_path):
    reference = T5(q_scaling=0.7)
    edit_settings(reference.write_folder(tmp_path), "[structure]", "[structure]\nq_scaling = 0.7")
    assert_greedy(pf.load(tmp_path, "float32"), reference)


WI = "decoder.block.0.layer.2.DenseReluDense.wi.weight"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{WI}.1.bin", None, "lacks the weights {}"),
        ("decoder.final_layer_norm.weight.bin", None, "lacks the weights {}"),
        (f"{WI}.2.bin", 4, "no use for the weights {}"),
        ("decoder.block.2.layer.0.layer_norm.weight.bin", 80, "no use for the weights {}"),
        ("decoder.final_layer_norm.bias.bin", 80, "no use for the weights {}"),
        (f"{WI}.0.bin", -80, r"{} has 1360 bytes; .* 1/2 of a float32 tensor \[20, 36\]"),
        (f"{WI}.1.bin", 1, "{} has 1441 bytes"),
        ("shared.weight_T.bin", -2960, r"{} has 0 bytes; .* \[37, 20\]"),
    ],
)
def test_bad_files_are_named(name, change, message, tmp_path):
    reference = T5(**PLAIN)
    weights, path = reference.weight_class("decoder"), tmp_path / name
    weights.load_from_bin(reference.write_folder(tmp_path, 2), "Megatron")
    loaded = list(weights.w)
    if change is None:
        path.unlink()
    else:
        path.write_bytes(bytes((path.stat().st_size if path.exists() else 0) + change))
    for load in (lambda: pf.load(tmp_path), lambda: weights.load_from_bin(tmp_path, "Megatron")):
        with pytest.raises(ValueError, match=message.format(name)):
            load()
    assert all(now is before for now, before in zip(weights.w, loaded, strict=True))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[structure]", "[other]", "config.ini cannot be parsed: No section: 'structure'"),
        ("d_ff = 36", "d_ff = many", r"d_ff in \[encoder\] of .* is 'many'"),
        ("eos_token_id", "end", "lacks the setting 'eos_token_id'"),
        ("fp32", "int8", "weight_data_type in .* is 'int8'"),
        ("t5_with_bias = 1", "t5_with_bias = maybe", "t5_with_bias in .* is 'maybe'"),
        ("decoder = [1]", "decoder = [2]", r"moe_layers_in_decoder in .* is 2"),
        ("gated_activation = false", "gated_activation = true", "experts cannot be gated"),
        ("moe_k = 1", "moe_k = 4", "moe_k in .* is 4; it must be from 1 to 3"),
        ("moe_k = 1", "", "moe_k in .* is missing"),
        ("[decoder]", "[decoder]\nq_scaling = 2", "q_scaling in .* would have no effect"),
        ("[encoder]", "[encoder]\nfeed_forward_proj = geglu", "they must agree"),
    ],
)
def test_bad_settings_are_named(old, new, message, tmp_path):
    edit_settings(T5(**EXPERTS).write_folder(tmp_path, deepspeed=True), old, new)
    with pytest.raises((ValueError, TypeError), match=message):
        pf.load(tmp_path)


def test_casts_reach_every_entry(tmp_path):
    reference = T5(adapter=8)
    weights = reference.weight_class("decoder")
    weights.load_from_bin(reference.write_folder(tmp_path), "Megatron")
    expected = reference.weight_list("decoder")
    for cast, dtype in [
        (weights.to_half, "float16"),
        (weights.to_float, "float32"),
        (weights.to_bfloat16, "bfloat16"),
        (weights.to_single, "float32"),
    ]:
        cast()
        expected = [entry.astype(dtype) for entry in expected]
        for found, entry in zip(weights.w, expected, strict=True):
            np.testing.assert_array_equal(to_array(found).ravel(), entry.ravel(), strict=True)
    assert list(weights.state_dict().values()) == weights.w

    weights.w[9] = weights.w[9] * 1e6
    with pytest.raises(ValueError, match=r"w\[9\] holds .* too large for float16"):
        weights.to_half()
    assert weights.w[0].dtype == paddle.float32
    if paddle.get_device() == "cpu":
        with pytest.raises(ValueError, match=r"no CUDA|sees 0 GPU"):
            weights.to_cuda()
    else:
        weights.to_cuda()
        assert all(not entry.place.is_cpu_place() for entry in weights.w)
