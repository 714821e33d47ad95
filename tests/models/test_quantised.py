"""Quantised safetensors are read exactly, and a model can be rounded as it is loaded."""

import gguf
import pytest
import torch

from forerun import LLM, ConfigError, ModelError
from forerun.core.config.settings import load_settings
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.models.native.families import FAMILIES
from forerun.core.registry.plugin_set import load_target
from forerun.kernels.quantised import Quantised
from forerun.kernels.reference import ReferenceKernels
from quantised_files import FORMATS, SIZES, awq, gptq, rewrite, write
from support import PROMPT, WHOLE, build, byte_tokenizer, greedy, logits_of, run, save

Q = "model.layers.0.self_attn.q_proj"
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}


def distance(model, reference, **settings):
    """The largest error in the logits after the prompt. The reference kernels do not round activations."""
    settings = {"kernels": "reference", "logprobs_mode": "raw_logits", "max_logprobs": -1} | settings
    found = run(model, greedy(1, logprobs=64), **settings).outputs[0].logprobs[0]
    expected = logits_of(reference, PROMPT)[-1]
    return max(abs(found[token].logprob - float(expected[token])) for token in range(64))


@pytest.fixture
def packed(monkeypatch):
    """The bits of each matrix that the reference kernels are given."""
    seen, pack = [], ReferenceKernels.pack

    def noting(kernels, weight, bias=None):
        seen.append(weight.bits if isinstance(weight, Quantised) else 8 * weight.itemsize)
        return pack(kernels, weight, bias)

    monkeypatch.setattr(ReferenceKernels, "pack", noting)
    return seen


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read_exactly_and_stays_quantised(name, tmp_path, caplog):
    folder, reference = write(tmp_path, name, "qwen2")
    weights = {name: read() for name, read in Checkpoint(folder, None).tensors().items()}
    assert weights.keys() == reference.state_dict().keys()
    for key, expected in reference.state_dict().items():
        assert isinstance(weights[key], Quantised) == key.endswith("_proj.weight")
        assert torch.equal(weights[key].widen() if key.endswith("_proj.weight") else weights[key], expected), key
    assert distance(folder, reference) < 1e-4 and not caplog.records


def test_modules_may_be_ignored_or_differ_from_the_rest(tmp_path, packed):
    rules = {r"+:.*\.1\.mlp": {"bits": 8, "group_size": 32}, "-:.*k_proj": {}}
    (config, usual), (_, finer) = gptq(dynamic=rules), gptq(8, 32)
    format = config, lambda module, weight: (finer if ".1.mlp" in module else usual)(module, weight)
    files = write(tmp_path, format, chosen=lambda name: ("_proj" in name and "k_proj" not in name) or "head" in name)
    assert distance(*files) < 1e-4
    assert packed == [32, 4, *[4, 32, 4, 4, 4, 4], *[4, 32, 4, 4, 8, 8]]


@pytest.mark.parametrize(("format", "sizes"), [(awq(8), {}), (awq(16), {}), (gptq(), {"hidden_size": 40})])
def test_matrices_that_the_kernels_cannot_hold_are_widened_with_one_warning(format, sizes, tmp_path, caplog):
    assert distance(*write(tmp_path, format, **sizes)) < 1e-4
    assert ["they are widened" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("family", "format", "sizes", "floats"),
    [
        ("gemma2", "gptq act-order", {}, 1),
        ("phi3", "fp8 per tensor", {}, 1),
        ("gpt_neox", "W4A16", {"head_dim": "omit"}, 1),
        ("qwen3_moe", "awq", EXPERTS | {"num_experts": 3}, 1),
        ("mixtral", "fp8 per block", EXPERTS | {"num_local_experts": 3}, 1),
        ("gpt_oss", ({"quant_method": "mxfp4"}, None), {"num_experts_per_tok": 2, "num_local_experts": 3}, 9),
    ],
)
def test_other_families_keep_their_linear_layers_and_experts_packed(
    family, format, sizes, floats, tmp_path, packed, caplog, monkeypatch
):
    monkeypatch.delitem(FAMILIES, family, raising=False)
    folder, reference = write(tmp_path, format, family, **sizes)
    assert distance(folder, reference) < 1e-4 and not any(one.name == "forerun" for one in caplog.records)
    assert packed.count(32) == floats and len(packed) >= 9
    assert distance(folder, reference, kernels="auto") < 0.1


def test_a_quantised_embedding_serves_as_a_tied_output_layer(tmp_path, packed):
    for family in ("llama", "gemma2"):
        options = {"chosen": lambda name: "embed" in name or "_proj" in name, "tie_word_embeddings": True}
        assert distance(*write(tmp_path / family, "W8A16", family, **options)) < 1e-4
    assert set(packed) == {8}


def test_a_matrix_that_is_no_plain_linear_layers_is_widened_with_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.delitem(FAMILIES, "qwen3_moe")
    options = {"chosen": lambda name: name.endswith("mlp.gate.weight"), "num_experts": 8, **EXPERTS}
    assert distance(*write(tmp_path, "gptq", "qwen3_moe", **options)) < 1e-4
    assert ["mlp.gate.weight' (2 such in all) as floats" in message for message in caplog.messages] == [True]


def without(part):
    return lambda tensors: {name: one for name, one in tensors.items() if name != f"{Q}.{part}"}


def changed(part, change):
    return lambda tensors: tensors | {f"{Q}.{part}": change(tensors[f"{Q}.{part}"])}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("gptq", without("qweight"), r"lacks the tensor '.*q_proj.qweight'"),
        ("gptq act-order", without("g_idx"), r"lacks the tensor '.*q_proj.g_idx'"),
        ("gptq", changed("g_idx", lambda x: x * 9), r"q_proj.g_idx' that does not put 64 inputs in each group"),
        ("awq", changed("scales", lambda x: x[1:]), r"q_proj.scales' as torch.float16 \[2, 64\], but needs .*3, 64"),
        ("fp8 per block", without("weight_scale_inv"), r"lacks the tensor '.*q_proj.weight_scale_inv'"),
        ("fp8 per tensor", changed("weight", lambda x: x[32:]), r"q_proj.weight' .*\[32, 96\], but needs \[64, 96\]"),
        ("fp8 per tensor", changed("weight", lambda x: x.to(torch.float8_e5m2)), r"q_proj.weight' as .*e5m2"),
        ("W4A16 with zero points", without("weight_zero_point"), r"lacks the tensor '.*q_proj.weight_zero_point'"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(format, change, message, family, tmp_path):
    with pytest.raises(ModelError, match=message):
        LLM(rewrite(write(tmp_path, format, family)[0], change), kernels="reference")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_8_bit_floats_are_refused_if_the_config_does_not_say_how_to_scale_them(family, tmp_path):
    with pytest.raises(ModelError, match=r"float8_e4m3fn\) in a way that its config does not describe"):
        LLM(write(tmp_path, "fp8 per tensor", family)[0], hf_overrides={"quantization_config": None})


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_packed_integers_are_refused_if_the_config_does_not_name_their_format(family, tmp_path):
    with pytest.raises(ModelError, match=r"stores '.*\.qweight', but its config\.json has no quantization_config"):
        LLM(write(tmp_path, "gptq", family)[0], hf_overrides={"quantization_config": None})


@pytest.mark.parametrize("family", ["qwen2", "granite"])
def test_a_spare_bias_is_reported_only_if_it_is_not_all_zeros(family, tmp_path, caplog):
    folder, reference = write(tmp_path, "gptq", family)
    for value in (0.0, 1.0):
        spare = {"model.layers.0.mlp.down_proj.bias": torch.full((SIZES["hidden_size"],), value)}
        assert distance(rewrite(folder, lambda tensors, spare=spare: tensors | spare), reference) < 1e-3
        assert ("down_proj.bias" in caplog.text) == bool(value)


def test_bench_says_why_transformers_cannot_race_a_format(cli, tmp_path):
    folder, _ = write(tmp_path, "awq", vocab_size=320)
    byte_tokenizer().save_pretrained(folder)
    code, _, err = cli("bench", "--model", folder, "--limit", 1, "--max-tokens", 2, "--transformers")
    assert code == 2 and "transformers cannot load" in err and "drop --transformers" in err


def grouped(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes', which is not supported"),
        ({"group_size": 64, "bits": 4}, "'bits': 4}, which names no quant_method, as in MLX's"),
        ({"quant_method": "gptq"}, "bits is missing"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        (grouped() | {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
        (grouped(num_bits=4, type="float", group_size=16), "must be MXFP4"),
        (grouped(type="codebook"), "type is 'codebook'"),
        (grouped() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "is 'sparse-24-bitmask'"),
        (grouped() | {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}, "is 'input'"),
    ],
)
def test_an_unknown_scheme_is_named(config, message, tmp_path):
    save(tmp_path, build())
    with pytest.raises(ModelError, match=message):
        LLM(rewrite(tmp_path, **config))


def test_the_setting_must_match_the_checkpoint(tmp_path):
    folder, reference = write(tmp_path, "gptq")
    assert distance(folder, reference, quantization="gptq_marlin") < 1e-4
    for model, settings, message in (
        (folder, {"quantization": "awq"}, "already quantised, as gptq, so it cannot run as awq"),
        (folder, {"quantization": "q4_0"}, "already quantised"),
        (reference, {"quantization": "fp8"}, "is not stored as fp8"),
        (folder, {"load_format": "gguf"}, "is not a GGUF file"),
        (reference, {"speculative_config": {"model": folder, "quantization": "int8"}}, "already quantised"),
        (reference, {"speculative_config": {"model": folder, "quantization": "awq"}}, "already quantised"),
    ):
        with pytest.raises(ConfigError, match=message):
            LLM(model, kernels="reference", **settings)
    with pytest.raises(ModelError, match="'dummy' cannot make weights"):
        LLM(folder, load_format="dummy")
    reference.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ModelError, match="quantised model in memory"):
        LLM(reference)


def rounded_by_gguf(model, scheme, tables):
    """Round a model's layers to `scheme` and its `tables` to Q8_0, with the gguf package."""
    for name, weight in model.state_dict().items():
        if (table := name.endswith(tables)) or name.endswith(("_proj", "_proj.weight")):
            weight = weight.mT if weight.dim() == 3 and model.config.model_type == "gpt_oss" else weight
            kind = gguf.GGMLQuantizationType["Q8_0" if table else scheme.upper()]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.contiguous().numpy(), kind), kind)))
    return model


@pytest.mark.parametrize("scheme", ["q8_0", "q4_0"])
@pytest.mark.parametrize(
    ("family", "sizes", "tables"),
    [
        ("llama", {}, ("embed_tokens.weight", "lm_head.weight")),
        ("qwen3", {"tie_word_embeddings": True}, ("lm_head.weight",)),
        ("qwen3_moe", EXPERTS | {"num_experts": 3}, ("embed_tokens.weight", "lm_head.weight")),
        ("gpt_oss", {"num_experts_per_tok": 2, "num_local_experts": 3}, ("embed_tokens.weight", "lm_head.weight")),
        ("olmoe", {"num_experts_per_tok": 2, "num_experts": 3, "head_dim": "omit"}, ("lm_head.weight",)),
    ],
)
def test_a_model_is_rounded_at_load_as_llama_cpp_rounds_it(scheme, family, sizes, tables, packed):
    model = build(family, **SIZES | sizes)
    for parameter in model.parameters():  # but not the rotary frequencies, which are a buffer
        parameter.data = parameter.data.bfloat16()
    (reference := build(family, **SIZES | sizes)).load_state_dict(model.state_dict())
    reference = rounded_by_gguf(reference, scheme, tables)
    assert distance(model, reference, quantization=scheme) < 2e-4
    routers = {16} if family in ("qwen3_moe", "gpt_oss") else set()
    assert set(packed) == {8, int(scheme[1])} | routers


def test_a_draft_model_may_be_quantised_or_rounded(tmp_path):
    folder, model = write(tmp_path, "gptq")
    expected = run(model, greedy(40)).outputs
    for drafter in ({"model": folder}, {"model": model, "quantization": "Q8_0"}):
        result = run(model, greedy(40), speculative_config=drafter | WHOLE)
        assert result.outputs == expected and result.speculation.accepted > 20
    coarse = run(model, greedy(40), speculative_config={"model": model, "quantization": "q4_0", **WHOLE})
    assert coarse.outputs == expected and 0 < coarse.speculation.accepted < coarse.speculation.drafted


def test_memory_is_checked_at_the_size_that_the_weights_will_have(tmp_path, monkeypatch):
    folder, model = write(tmp_path, "gptq", num_hidden_layers=4)
    monkeypatch.setattr("forerun.core.device.hardware.free_bytes", lambda _: model.num_parameters())
    for fits, settings in (
        (0, {"model": model}),
        (1, {"model": folder}),
        (1, {"model": model, "quantization": "q4_0"}),
    ):
        try:
            load_target(load_settings(None, settings | {"kernels": "reference", "dtype": "bfloat16"}))
            assert fits
        except ModelError as error:
            assert not fits and "does not fit" in str(error)


def test_rounded_and_quantised_models_have_identities_and_warm_ups_of_their_own(tmp_path):
    folder, model = write(tmp_path, "gptq")
    cases = [
        (folder, None),
        (write(tmp_path / "other", "gptq v2")[0], None),
        *((model, x) for x in (None, "q8_0", "q4_0")),
    ]
    targets = [
        load_target(load_settings(None, {"model": m, "quantization": q, "kernels": "reference"})) for m, q in cases
    ]
    for target in targets:
        target.identify.settle()
    assert len({target.identify().weight_version for target in targets}) == len(cases)
    assert len({target.identify.sample for target in targets}) == len(cases)
    assert len({target.checkpoint.fingerprint() for target in targets}) == len(cases)
