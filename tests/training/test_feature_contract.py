"""Manifests and token maps, and what the reader makes of whole, damaged and foreign batches."""

import json
import random

import jsonschema_rs
import pytest
import torch

import forerun
from forerun import FeatureBatch, FeatureError, FeatureManifest, FeatureSequence, FeatureWriter, TokenMap
from support import ROOT
from training_support import TOKEN_MAP, edit, vime_batch

MODEL = forerun.ModelIdentity(name="m", weight_version="w", config_digest="c", tokenizer_digest="t")
SCHEMA = json.loads((ROOT / "docs/feature-manifest.schema.json").read_text())
FIRST, SECOND, THIRD = TOKEN_MAP["selected_tokens"]


@pytest.mark.parametrize(
    ("selected", "message"),
    [
        ([FIRST | {"sample_id": 9}], "sample 9, position 1: the sample is unknown"),
        ([FIRST | {"token_position": -1}], "sample 7, position -1: a position cannot be negative"),
        ([FIRST | {"token_position": 3}], "sample 7, position 3: it must lie before the sequence's last position, 3"),
        ([FIRST | {"token_position": 0}], "sample 7, position 0: it is masked out"),
        ([THIRD | {"packed_position": 0}], "sample 3, position 0: its packed position must be 4, not 0"),
        ([SECOND | {"target_token_id": 32}], "sample 7, position 2: its target must be the next token, 33, not 32"),
        ([FIRST, FIRST], "sample 7, position 1: it is selected twice"),
        ([FIRST, SECOND, FIRST], "sample 7, position 1: it is selected twice"),
        ([THIRD, SECOND], "sample 7, position 2: it is out of order"),
        ([], "no token is selected"),
        ([FIRST | {"token_position": True}], "valid integer"),
    ],
)
def test_each_fault_of_a_selected_token_has_its_own_message(selected, message):
    with pytest.raises(ValueError, match=message):
        TokenMap.model_validate(TOKEN_MAP | {"selected_tokens": selected})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample_id": 7}, "sample 7 names two sequences"),
        ({"loss_mask": [1, 0]}, "sample 3 has 3 tokens, but a loss mask of 2"),
        ({"loss_mask": [1, 0, 1]}, "sample 3, position 2: the loss mask must end in 0"),
        ({"loss_mask": [2, 0, 0]}, "less than or equal to 1"),
        ({"token_ids": [], "loss_mask": []}, "sample 3 has no tokens"),
        ({"token_ids": [40, 41], "loss_mask": [1, 0]}, r"sequence_offsets\[2\] must be 6"),
        ({"token_ids": [-1, 41, 42]}, "greater than or equal to 0"),
    ],
)
def test_a_faulty_sequence_is_named(change, message):
    first, second = TOKEN_MAP["sequences"]
    with pytest.raises(ValueError, match=message):
        TokenMap.model_validate(TOKEN_MAP | {"sequences": [first, second | change]})


def test_a_built_map_selects_every_unmasked_position_and_survives_json():
    assert TokenMap.of(FeatureSequence(**one) for one in TOKEN_MAP["sequences"]) == TokenMap(**TOKEN_MAP)
    rng = random.Random(0)
    for _ in range(50):
        masks = [[1, *rng.choices([0, 1], k=rng.randrange(6)), 0] for _ in range(rng.randint(1, 4))]
        built = TokenMap.of(
            FeatureSequence(sample_id=9 - number, token_ids=rng.choices(range(99), k=len(mask)), loss_mask=mask)
            for number, mask in enumerate(masks)
        )
        flat = [flag for mask in masks for flag in mask]
        assert [one.packed_position for one in built.selected_tokens] == [at for at, flag in enumerate(flat) if flag]
        assert TokenMap.model_validate_json(built.model_dump_json()) == built


@pytest.fixture
def stored(tmp_path):
    """The manifest of a batch that we wrote."""
    with FeatureWriter(tmp_path / "store", MODEL, [1, 2], dtype="float32") as writer:
        writer.add([5, 6, 7, 8], 2, torch.arange(24.0).view(3, 8), torch.ones(2, 4))
    [path] = (tmp_path / "store").rglob("*.json")
    return path


def test_a_batch_reads_back_and_fits_the_published_schema(stored):
    batch, data = FeatureBatch.open(stored), json.loads(stored.read_text())
    assert FeatureManifest.model_validate(data) == FeatureManifest(**batch.manifest.model_dump()) == batch.manifest
    assert FeatureManifest.model_json_schema() == SCHEMA
    jsonschema_rs.validate(SCHEMA, data)
    tensors = batch.load()
    assert tensors.taps.flatten().tolist() == [*range(24), *[0] * 8] and tensors.features.tolist() == [[1] * 4] * 2
    assert data["token_map"]["sequences"][0]["loss_mask"] == [0, 1, 1, 0] and data["byte_count"] == (32 + 8) * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ready": False}, "is not ready"),
        ({"schema_version": 3, "novelty": 1}, "schema version 3 is newer than 2; upgrade forerun"),
        ({"schema_version": True}, "'schema_version'"),
        ({"checksum": "0" * 64}, "fails its checksum"),
        ({"checksum": None}, "needs a checksum"),
        ({"byte_count": 8}, "byte_count must be 160"),
        ({"dtype": "bfloat16", "byte_count": 80}, "its manifest calls for"),
        ({"head_source_version": "older"}, "is not its output head's"),
        ({"layer_ids": [2, 1]}, "must ascend"),
        ({"capture_point": "lm_head_input"}, "does not go with layer_ids"),
        ({"payload_ref": "gone.safetensors"}, "lacks its file"),
        ({"colour": "red"}, "unknown field 'colour'"),
        ({"token_map": TOKEN_MAP | {"selected_tokens": [THIRD, FIRST]}}, "sample 7, position 1: it is out of order"),
        *(({"payload_ref": name}, "bare file name") for name in ("../x", "/x", "..", "a\\x", "C:x")),
    ],
)
def test_a_faulty_manifest_is_refused_with_the_reason(stored, changes, message):
    edit(stored, **changes)
    with pytest.raises(FeatureError, match=message) as refusal:
        FeatureBatch.open(stored).load()
    assert str(stored) in str(refusal.value)


def test_only_a_batch_of_a_newer_schema_is_not_to_be_removed(stored):
    edit(stored, upgrade=1)  # a word of the other message
    with pytest.raises(FeatureError, match=r"unknown field 'upgrade'.*; remove that batch, or copy it again$"):
        FeatureBatch.open(stored)
    edit(stored, schema_version=3)
    with pytest.raises(FeatureError, match=r"upgrade forerun to read it$"):
        FeatureBatch.open(stored)


def test_a_file_that_is_cut_anywhere_or_changed_is_refused(stored):
    for path, message in ((stored.with_suffix(".safetensors"), "truncated"), (stored, "invalid JSON|Invalid JSON")):
        whole = path.read_bytes()
        for size in range(0, len(whole), 7):
            path.write_bytes(whole[:size])
            with pytest.raises(FeatureError, match=message):
                FeatureBatch.open(stored).load()
        path.write_bytes(whole)
    (path := stored.with_suffix(".safetensors")).write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(FeatureError, match="checksum"):
        FeatureBatch.open(stored).load()


def test_a_store_may_link_to_other_stores_and_a_writer_refuses_one_with_a_cut_payload(stored, tmp_path):
    (merged := tmp_path / "merged").mkdir()
    for name, place in (("a", tmp_path / "store"), ("again", tmp_path / "store"), ("loop", merged)):
        (merged / name).symlink_to(place)
    assert [len(batch.load().features) for batch in forerun.read_features(merged)] == [2]
    (payload := stored.with_suffix(".safetensors")).write_bytes(payload.read_bytes()[:-1])
    with pytest.raises(FeatureError, match="truncated"):
        FeatureWriter(merged, MODEL, [1, 2])


def test_a_link_cannot_lead_out_of_the_folder(stored, tmp_path):
    payload = stored.with_suffix(".safetensors")
    payload.symlink_to(payload.rename(tmp_path / "elsewhere"))
    with pytest.raises(FeatureError, match="leaves its folder"):
        FeatureBatch.open(stored).load()


@pytest.mark.parametrize(
    ("field", "message"),
    [("weight_version", "weight version"), ("config_digest", "model config"), ("tokenizer_digest", "tokenizer")],
)
def test_a_batch_from_another_model_is_refused_by_readers_and_writers(stored, field, message):
    other = MODEL.model_copy(update={field: "x"})
    FeatureBatch.open(stored).require_model(MODEL.model_copy(update={"name": "moved"}))
    with pytest.raises(FeatureError, match=f"another {message}"):
        FeatureBatch.open(stored).require_model(other)
    with pytest.raises(FeatureError, match=f"another {message}"):
        FeatureWriter(stored.parents[2], other, [1, 2])


@pytest.mark.parametrize("variant", [{}, {"hidden_size": 4}], ids=["first", "stricter"])
def test_both_forms_of_schema_1_are_read_for_what_they_hold(tmp_path, variant):
    features = vime_batch(tmp_path, head := torch.randn(50, 4), **variant)
    [batch] = forerun.read_features(tmp_path)
    jsonschema_rs.validate(SCHEMA, json.loads(batch.path.read_text()))
    assert torch.equal(batch.load().features, features) and batch.load().taps is None
    assert torch.equal(batch.load_output_layer(), head)
    edit(batch.path, payload_ref="../../elsewhere")
    with pytest.raises(FeatureError, match="its folder"):
        FeatureBatch.open(batch.path).load()
