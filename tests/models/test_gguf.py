"""A GGUF file is the model that it was made from, with the weights that the gguf package reads in it."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from forerun import LLM, CheckpointInfo, ModelError, SamplingParams
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.loader.gguf.blocks import BLOCK_TYPES
from forerun.core.loader.identity import Identifier
from forerun.core.loader.weights import bytes_per_weight
from forerun.kernels.quantised import Quantised, join_outputs
from gguf_files import random_blocks, small, vocabulary_keys, write_gguf
from support import PLAIN, PROMPT, WHOLE, baseline, byte_tokenizer, forcing, greedy, run, save

KEPT = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
TEXT = vocabulary_keys(byte_tokenizer(), size=320)


def assert_same_model(name, model, tolerance=2e-4, **settings):
    tokens, logits, _ = baseline(model, PROMPT, 6)
    output = run(name, greedy(6, logprobs=0, logits_processors=[forcing(tokens)]), **settings).outputs[0]
    found = [step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)]
    assert found == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=tolerance)


def identity_of(name):
    return Identifier(Checkpoint(name, None), lambda: None, lambda: None)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf"
    write_gguf(path, small(), "Q8_0", TEXT)
    return path


@pytest.mark.parametrize("kind", KEPT)
def test_any_bytes_of_a_kept_type_are_read_exactly_and_stay_quantised(tmp_path, kind):
    blocks = random_blocks(kind, 2100, 512)  # more than is unpacked at once
    write_gguf(tmp_path / "a.gguf", small(), tensors={"blk.0.ffn_down.weight": (blocks, Type[kind])})
    weight = Checkpoint(tmp_path / "a.gguf", None).tensors()["model.layers.0.mlp.down_proj.weight"]()
    assert isinstance(weight, Quantised) and int(weight.codes.max()) == 2**weight.bits - 1
    assert np.array_equal(weight.widen().numpy(), gguf.dequantize(blocks, Type[kind]))


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", "F32", {"attention_bias": True, "mlp_bias": True}),
        ("llama", "F16", {"tie_word_embeddings": True, "head_dim": 32}),
        ("mistral", "BF16", {"sliding_window": 4}),
        ("qwen2", "F16", {}),
        ("qwen3", "F32", {"tie_word_embeddings": True}),
    ],
)
def test_each_family_gives_the_logprobs_of_transformers(tmp_path, caplog, family, kind, options):
    keys = {"llama.attention.sliding_window": options.get("sliding_window")}
    assert_same_model(tmp_path / "a.gguf", write_gguf(tmp_path / "a.gguf", small(family, **options), kind, keys))
    stored = Checkpoint(tmp_path / "a.gguf", None).tensors()["model.embed_tokens.weight"]()
    assert stored.dtype == {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind]
    assert not caplog.text


def test_a_file_of_mixed_types_holds_the_rounded_weights_in_the_original_order(tmp_path):
    kinds = {"q_proj": "Q4_0", "k_proj": "Q5_1", "down_proj": "Q6_K", "embed_tokens": "IQ4_NL", "up_proj": "F16"}
    rounded = write_gguf(tmp_path / "a.gguf", small(), lambda name: kinds.get(name.split(".")[-2], "Q8_0"))
    read = {name: read() for name, read in Checkpoint(tmp_path / "a.gguf", None).tensors().items()}
    widened = {name: one.widen() if isinstance(one, Quantised) else one.float() for name, one in read.items()}
    torch.testing.assert_close(widened, dict(rounded.state_dict()), rtol=0, atol=0)
    assert_same_model(tmp_path / "a.gguf", rounded, tolerance=0.15)  # a CPU rounds the activations


def test_other_types_are_widened_with_one_warning(tmp_path, caplog):
    kinds = {"model.layers.0.mlp.down_proj.weight": "Q2_K", "model.layers.1.mlp.down_proj.weight": "Q3_K"}
    rounded = write_gguf(path := tmp_path / "a.gguf", small(), lambda name: kinds.get(name, "F32"))
    assert_same_model(path, rounded, dtype="float32")
    assert [record.getMessage().count("2 tensors in Q2_K, Q3_K") for record in caplog.records] == [1]
    assert_same_model(path, rounded, tolerance=5e-3)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192},
        {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 32},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096},
        {"rope_type": "linear", "factor": 2.0},
    ],
)
def test_rope_scaling_is_kept(tmp_path, rope):
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    model = small(max_position_embeddings=16384)
    config = type(model.config).from_dict(model.config.to_dict() | {"rope_parameters": rope | bands})
    scaled = type(model)(config).eval()
    scaled.load_state_dict(model.state_dict())
    if bands:
        divisors = model.model.rotary_emb.inv_freq / ROPE_INIT_FUNCTIONS[kind](config)[0]
        extras = {"tensors": {"rope_freqs.weight": (divisors.numpy(), Type.F32)}}
    else:
        keys = {"type": kind, "factor": rope["factor"], "original_context_length": original}
        extras = {"keys": {f"llama.rope.scaling.{key}": value for key, value in keys.items()}}
    write_gguf(path := tmp_path / "a.gguf", scaled, **extras)
    assert_same_model(path, scaled, max_model_len=32)
    assert original == 32 or identity_of(path).config_digest() == identity_of(scaled).config_digest()


def test_the_file_gives_the_chat_template_the_stop_tokens_and_the_sampling_defaults(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|eot_id|>", "<turn>", "<other>"], special_tokens=True)
    keys = vocabulary_keys(tokenizer, size=320) | {"tokenizer.ggml.eot_token_id": 258, "general.sampling.top_k": 1}
    write_gguf(path := tmp_path / "a.gguf", small(), keys=keys)
    with LLM(path, speculative_config=PLAIN) as llm:
        for stop in (256, 257, 258):
            params = SamplingParams(max_tokens=5, logits_processors=[forcing([66, 259, stop, 66, 66])])
            result = llm.chat([{"role": "user", "content": "hi"}], params)[0]
            assert result.outputs[0].token_ids == [66, 259, stop]
        assert result.prompt_token_ids == tokenizer.encode("[user]hi[reply]")
        sampled = llm.generate([{"prompt_token_ids": PROMPT}])[0]
        assert sampled.outputs[0].token_ids[:6] == baseline(small(), PROMPT, 6)[0]


def test_a_file_drafts_and_is_drafted_for_without_changing_a_bit(quantised, tmp_path):
    plain = run(quantised, greedy(logprobs=2), "hello")
    drafted = run(quantised, greedy(logprobs=2), "hello", speculative_config={"model": str(quantised), **WHOLE})
    assert drafted.outputs == plain.outputs and drafted.speculation.accepted >= 12
    assert run(small(), greedy(), speculative_config={"model": str(quantised), **WHOLE}).speculation.accepted


def test_a_file_serves_as_the_tokenizer_of_another_model_and_takes_overrides(quantised):
    for name in (quantised, quantised.parent):
        assert run(small(), greedy(1), "hi", tokenizer=name).prompt_token_ids == byte_tokenizer().encode("hi")
    with LLM(quantised, hf_overrides={"max_position_embeddings": 77}, speculative_config=PLAIN) as llm:
        assert llm.engine.max_model_len == 77


def test_a_split_file_loads_by_any_part_and_a_missing_or_renamed_part_is_named(tmp_path):
    model = write_gguf(tmp_path / "a.gguf", small(), split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert_same_model(second, model)
    assert CheckpointInfo(tmp_path).tensor_names == model.state_dict().keys()
    third.unlink()
    with pytest.raises(ModelError, match=r"split into 3 files, and .*a-00003-of-00003\.gguf is missing"):
        LLM(first)
    with pytest.raises(ModelError, match=r"b\.gguf is part 1 of 3"):
        LLM(first.rename(tmp_path / "b.gguf"))


def test_a_folder_stands_for_its_one_model_or_for_the_type_after_a_colon(tmp_path):
    def layers(name):
        return CheckpointInfo(name).config["num_hidden_layers"]

    write_gguf(tmp_path / "m-BF16.gguf", small(num_hidden_layers=1))
    (tmp_path / "mmproj-F16.gguf").touch()
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert layers(tmp_path) == 1
    write_gguf(tmp_path / "m.f16.gguf", small())
    assert [layers(f"{tmp_path}:{tag}") for tag in ("bf16", "F16", "m.f16.gguf")] == [1, 2, 2]
    for name, problem in ((tmp_path, "several GGUF models"), (f"{tmp_path}:Q8_0", "no GGUF model that fits 'Q8_0'")):
        with pytest.raises(ModelError, match=f"{problem}; .*: m-BF16.gguf, m.f16.gguf"):
            layers(name)
    assert layers((tmp_path / "m.f16.gguf").rename(tmp_path / "sha256-0123")) == 2
    assert layers(save(tmp_path, small(num_hidden_layers=3))) == 3


def test_a_folders_model_is_told_from_its_companions_however_it_is_spelt(tmp_path):
    write_gguf(tmp_path / "a.gguf", small(), split_max_tensors=16)
    for part in list(tmp_path.iterdir()):
        part.rename(tmp_path / part.name.upper())
    for name in ("imatrix_unsloth.gguf", "m-imatrix.gguf", "m-Q8_0.imatrix.gguf", "._m-Q4_K_M.gguf"):
        (tmp_path / name).touch()
    assert CheckpointInfo(tmp_path).tensor_names == small().state_dict().keys()
    write_gguf(tmp_path / "my model (1)-Q4_K_M-imatrix.gguf", small(num_hidden_layers=1))
    for tag in ("Q4_K_M", "my model (1)-Q4_K_M-imatrix.gguf"):
        assert CheckpointInfo(f"{tmp_path}:{tag}").config["num_hidden_layers"] == 1


@pytest.mark.parametrize(("dtype", "size"), [("auto", 2), ("float32", 4)])
def test_memory_is_checked_at_the_widened_size(tmp_path, dtype, size):
    model = small(hidden_size=256, num_hidden_layers=1)
    write_gguf(path := tmp_path / "a.gguf", model, lambda name: "Q2_K" if "mlp" in name else "Q8_0")
    count, widened = model.num_parameters(), 3 * 256 * 256
    found = bytes_per_weight(Checkpoint(path, None), dtype, count) * count
    assert found == pytest.approx(widened * size + (count - widened) * 34 / 32, rel=0.02)


def test_a_file_that_is_cut_anywhere_is_called_truncated(quantised, tmp_path):
    whole, start = quantised.read_bytes(), gguf.GGUFReader(quantised).data_offset
    for size in [0, 3, 4, 9, *range(24, start, 97), start, len(whole) // 2, len(whole) - 40]:
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(ModelError, match=rf"cut\.gguf is truncated: it has {size:,} bytes"):
            CheckpointInfo(tmp_path / "cut.gguf")


def test_a_damaged_header_never_gives_another_kind_of_error(quantised, tmp_path):
    whole, start = quantised.read_bytes(), gguf.GGUFReader(quantised).data_offset
    refused = 0
    for place in [*range(0, 640, 7), *range(start - 1300, start, 23)]:
        (tmp_path / "bad.gguf").write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        try:
            checkpoint = Checkpoint(tmp_path / "bad.gguf", None)
            checkpoint.tensors(), checkpoint.generation_config(), checkpoint.tokenizer()
        except ModelError as error:
            refused += "bad.gguf" in str(error)
    assert refused > 100


def _retyped(data, number, name=b"blk.0.attn_q.weight"):
    place = data.index(name) + len(name) + 4 + 16
    return data[:place] + bytes([number]) + data[place + 1 :]


def test_q6_0_of_ik_llama_cpp_follows_its_published_layout(tmp_path):
    random = np.random.default_rng(0)
    codes, scales = random.integers(0, 64, (128, 32), np.uint8), random.normal(0, 0.01, (128, 1)).astype("f2")
    tops = [codes[:, start : start + 8] >> 4 << shift for start, shift in ((0, 0), (16, 2), (8, 4), (24, 6))]
    blocks = np.hstack([scales.view("u1"), sum(tops), codes[:, :16] & 15 | codes[:, 16:] << 4])
    room = np.resize(blocks, (64, 68))  # the package cannot write this type, so it takes the place of Q8_0
    model = write_gguf(path := tmp_path / "a.gguf", small("qwen2"), tensors={"blk.0.attn_q.weight": (room, Type.Q8_0)})
    path.write_bytes(_retyped(path.read_bytes(), 133))
    weight = torch.tensor((codes.astype("f4") - 32) * scales).view(64, 64)
    assert torch.equal(Checkpoint(path, None).tensors()["model.layers.0.self_attn.q_proj.weight"]().widen(), weight)
    model.model.layers[0].self_attn.q_proj.weight.data = weight
    assert_same_model(path, model, kernels="reference")


@pytest.mark.parametrize(("kind", "number"), [("IQ4_K", 139), ("IQ5_K", 140)])
def test_the_types_in_ik_llama_cpps_iq4_mixes_give_its_own_values(tmp_path, kind, number):
    """The stored rows are random blocks, with what that program's `dequantize_row` functions make of them."""
    stored = np.load(Path(__file__).parents[1] / "stored" / "ik_llama_blocks.npz")
    blocks, weight = np.tile(stored[kind], (16, 1)), torch.tensor(stored[f"{kind} values"]).repeat(16, 1)
    room = {"blk.0.ffn_down.weight": (np.resize(blocks, (64, 272)), Type.Q8_0)}
    model = write_gguf(path := tmp_path / "a.gguf", small(), tensors=room)
    path.write_bytes(_retyped(path.read_bytes(), number, b"blk.0.ffn_down.weight"))
    assert torch.equal(Checkpoint(path, None).tensors()["model.layers.0.mlp.down_proj.weight"]().widen(), weight)
    model.model.layers[0].mlp.down_proj.weight.data = weight
    assert_same_model(path, model, tolerance=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "only a pointer .* `git lfs pull`"),
        (lambda data: b"<html>", "not a GGUF file"),
        (lambda data: b"GGUF\x09" + data[5:], "version 9"),
        (lambda data: b"GGUF\0\0\0\x03" + data[8:], "big-endian"),
        (lambda data: _retyped(data, 138), "'blk.0.attn_q.weight' in the unknown type 138"),
        (lambda data: _retyped(data, Type.I8), "'blk.0.attn_q.weight' as I8"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(quantised, tmp_path, change, message):
    (tmp_path / "a.gguf").write_bytes(change(quantised.read_bytes()))
    with pytest.raises(ModelError, match=rf"a\.gguf.* {message}"):
        LLM(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "rwkv7"}}, "unsupported architecture 'rwkv7'"),
        ({"keys": {"general.type": "adapter"}}, "of the type 'adapter', not a model"),
        ({"keys": {"llama.expert_count": 8}}, r"no valid llama\.expert_used_count"),
        ({"keys": {"llama.block_count": None}}, r"no valid llama\.block_count"),
        ({"keys": {"llama.attention.head_count_kv": [2, 1]}}, "a value for each layer"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "RoPE on a part of each head"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "RoPE scaling 'longrope'"),
        ({"tensors": {"blk.0.attn_sinks.weight": (np.zeros(4, "f4"), Type.F32)}}, "unknown tensor 'blk.0.attn_sinks"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor 'layers.1.mlp.up_proj.weight'"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, changes, message):
    write_gguf(tmp_path / "a.gguf", small(), **changes)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path / "a.gguf")


def test_a_wrong_path_a_revision_and_a_replaced_file_are_refused(quantised, tmp_path):
    with pytest.raises(ModelError, match=r"there is no file 'models/absent\.gguf'"):
        LLM("models/absent.gguf")
    with pytest.raises(ModelError, match="has no revisions"):
        LLM(quantised, revision="v2")
    (path := tmp_path / "a.gguf").write_bytes(quantised.read_bytes())
    readers = Checkpoint(path, None).tensors()
    path.write_bytes(b"GGUF")
    with pytest.raises(ModelError, match="replaced while it was being loaded"):
        readers["lm_head.weight"]()


def test_an_unrounded_file_has_the_identity_of_its_original_and_a_rounded_one_its_own(tmp_path):
    kinds = {"a": "F32", "b": "Q8_0", "c": "Q8_0", "d": "Q4_0"}
    for name, kind in kinds.items():
        write_gguf(tmp_path / name, small(), kind)
    whole, *rounded = (identity_of(tmp_path / name) for name in kinds)
    assert whole().difference(identity_of(small())()) is None
    assert all("weight version" in whole().difference(one()) for one in rounded)
    for values in (
        [one().weight_version for one in rounded],
        [one.sample for one in rounded],
        [Checkpoint(tmp_path / name, None).fingerprint() for name in "bcd"],
    ):
        assert values[0] == values[1] != values[2]


def test_the_commands_take_a_file(cli, quantised, tmp_path, monkeypatch):
    monkeypatch.chdir(quantised.parent)
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\nthree\nfour\n")
    model = ["--model", quantised.name]
    flags = [*model, "--prompts", prompts, "--max-tokens", 8]
    code, out, _ = cli("generate", "hi", *model, "--raw", "--temperature", 0, "--max-tokens", 5, "--json")
    assert (
        not code and json.loads(out)["outputs"][0]["token_ids"] == run(quantised, greedy(5), "hi").outputs[0].token_ids
    )
    code, out, _ = cli("bench", *flags, "-m", "ngram", "--transformers")
    assert not code and "transformers" in out
    assert not cli("collect", *flags, "--method", "eagle3", "--out", tmp_path / "features")[0]
    flags = [*model, "--method", "eagle3", "--features", tmp_path / "features", "--steps", 2]
    assert not cli("train", *flags, "--out", tmp_path / "head")[0]
    assert run(quantised, greedy(), speculative_config={"model": tmp_path / "head", **WHOLE}).speculation.drafted


def test_the_warm_up_of_a_file_is_written_once(quantised, tmp_path):
    stamps = []
    for _ in range(2):
        assert LLM(quantised, cache_dir=tmp_path, max_model_len=64, warm_up=True).warm_up()
        stamps += [[path.stat().st_mtime_ns for path in tmp_path.glob("warm-up-*tiny-Q8_0.gguf-*")]]
    assert stamps[0] == stamps[1] != []


def test_a_llama_file_starts_without_the_slow_parts_of_transformers(quantised):
    code = f"""
import sys
from forerun.core.loader.checkpoint import Checkpoint
Checkpoint({str(quantised)!r}, None).tokenizer().apply_chat_template([dict(role="user", content="hi")])
print([name for name in ("transformers.activations", "torch.distributed.tensor", "sympy") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_large_matrices_are_fused_without_changing_a_weight():
    parts = [BLOCK_TYPES["Q4_K"].unpack([random_blocks("Q4_K", 1100, 2048, seed)], 1100, 2048) for seed in (0, 1)]
    (joined,) = join_outputs(parts)
    assert torch.equal(joined.widen(), torch.cat([part.widen() for part in parts]))
