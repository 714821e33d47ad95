"""The parts of the vLLM adapter that need no vLLM. test_in_vllm_live.py runs all of it in vLLM's own engine."""

import random
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import forerun
from forerun import Admission, ConfigError, Draft, SamplingParams
from forerun.core.loader.tokenizer import Tokenizer
from forerun.frontends.adapters.in_vllm.custom_class import Rows
from forerun.frontends.adapters.in_vllm.drafter import Drafter, Target, plan
from forerun.frontends.adapters.in_vllm.params import ParamsReader
from support import ROOT, byte_tokenizer, plugin, tiny


def drafter(options=None):
    return Drafter(plan(3, options), Target("m", 64, 60), 4)


def chain(drafter, request, nodes=3):
    return [node.token for node in drafter.draft([request], nodes)[0]]


def test_the_entry_point_loads_nothing_else_and_is_silent_where_there_is_nothing_to_register_with():
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    script = f"""
import pkgutil, sys
sys.modules["vllm"] = None
pkgutil.resolve_name({entries["forerun"]!r})()
print([name for name in sys.modules if name.startswith(("forerun.core.api", "torch", "numpy"))])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_either_of_vllms_tables_chooses_the_proposers():
    config = {"method": ["ngram", "suffix"], "prompt_lookup_max": 2}
    additional = {"forerun": {"speculative_config": config, "share_history": True}, "other": 1}
    for chosen in (plan(3, config | {"share_history": True}, {"other": 1}), plan(3, None, additional)):
        assert [method.label for method in chosen.methods] == ["ngram", "suffix"] and chosen.share_history
        assert chosen.methods[0].choice.options.prompt_lookup_max == 2
    assert not plan(3).share_history
    for tables, message in (
        ((config, additional), "both set"),
        ((None, {"forerun": config}), "takes only"),
        (({"share_history": "false"}, None), "give true or false"),
        (({"num_speculative_tokens": 5}, None), "sets the draft's length"),
    ):
        with pytest.raises(ConfigError, match=message):
            plan(3, *tables)


def test_a_draft_stays_within_the_steps_limit_and_the_requests_length_and_ignores_embedded_positions():
    shared = drafter({"method": "ngram", "prompt_lookup_max": 1})
    request = shared.add(Admission(2, "a", 0, SamplingParams(), 4, 13, 4, None))
    shared.extend(request, [0, 0, 0, 0, 0])
    assert chain(shared, request) == []
    shared.extend(request, [5, 6, 7, 0])
    assert [chain(shared, request, nodes) for nodes in (3, 1, 0)] == [[5, 6, 7], [5], []]
    shared.extend(request, [5, 6])
    assert chain(shared, request) == [7]
    shared.extend(request, [7, 0, 5, 6])
    assert len(request.tokens) == 13 and chain(shared, request) == []


@pytest.mark.parametrize("standby", [False, True])
def test_a_requests_prediction_is_drafted_beside_the_chosen_proposers(standby):
    tokenizer = byte_tokenizer()
    shared = Drafter(plan(3, {"standby": standby}), Target("m", 257, 60, Tokenizer(tokenizer)), 4)
    request = shared.add(Admission(0, "a", 0, SamplingParams(prediction="Hello there"), 1, 60, 0, None))
    shared.extend(request, tokenizer.encode("?He"))
    assert tokenizer.decode(chain(shared, request)) == "llo" * standby


def test_a_prediction_is_taken_from_extra_args_and_a_wrong_one_is_logged_once(caplog):
    read = ParamsReader(64).read  # our parameters have vLLM's names
    params = read(SamplingParams(seed=3, extra_args={"prediction": [1, 63], "other": 1}))
    assert params == SamplingParams(seed=3, prediction=[1, 63], extra_args={"other": 1})
    for wrong in ([64], [-1], 3.5):
        assert read(SamplingParams(extra_args={"prediction": wrong})) == read(None) == SamplingParams()
    assert len(caplog.records) == 1 and "outside the vocabulary" in caplog.text


@pytest.mark.parametrize("share", [False, True])
def test_a_request_that_takes_anothers_slot_is_drafted_from_its_reply_only_if_history_is_shared(share):
    shared = drafter({"share_history": share})
    for text in ([1, 2, 3, 4, 5, 6, 7], [9, 3, 4]):
        request = shared.add(Admission(0, str(text), 0, SamplingParams(), 1, 60, 0, None))
        shared.extend(request, text)
    assert chain(shared, request) == [5, 6, 7] * share


def test_each_row_is_drafted_from_its_own_text_as_rows_move_come_and_go(caplog):
    def expected(tokens):
        first = tokens.index(tokens[-1]) + 1
        return tokens[first:][: min(3, max(59 - len(tokens), 0))]

    rng, texts = random.Random(0), []
    rows = Rows(drafter({"method": "ngram", "prompt_lookup_max": 1}))
    for _ in range(300):
        texts = [text for text in texts if len(text) < 56 and rng.random() > 0.03]
        texts += [[1] * rng.randint(8, 9) for _ in range(rng.randint(0, 4 - len(texts)))]
        rng.shuffle(texts)
        sampled, table = (
            [rng.choices(range(4), k=rng.choice([0, 1, 1, 1, 4])) for _ in texts],
            np.full((4, 60), 9, np.int32),
        )
        for row, (text, new) in enumerate(zip(texts, sampled, strict=True)):
            text += new
            table[row, : len(text)] = text
        drafts = rows.propose(sampled, np.array([*map(len, texts), 0]), table)
        assert drafts == [expected(text) if new else [] for text, new in zip(texts, sampled, strict=True)]
    assert not caplog.text


def test_a_tree_becomes_a_chain_and_what_needs_more_than_tokens_is_refused():
    assert Rows(drafter()).propose([[2]], [11], np.array([[1, 2, 3, 4, 5, 0, 2, 7, 0, 1, 2]])) == [[3, 4, 5]]
    for config, message in (
        ({"method": "recycle"}, "needs likeliest"),
        ({"method": "draft_model", "model": tiny()}, "cannot load a model"),
        ({"acceptance": "rejection"}, "judges it"),
    ):
        with pytest.raises(ConfigError, match=message):
            drafter(config)


@pytest.mark.parametrize("method", ["add", "observe", "propose", "remove"])
def test_a_proposers_failure_on_one_request_leaves_the_others_their_drafts(method, tmp_path, monkeypatch, caplog):
    (tmp_path / "fussy-1.dist-info").mkdir()
    (tmp_path / "fussy-1.dist-info/METADATA").write_text("Name: fussy\nVersion: 1\n")
    (tmp_path / "fussy-1.dist-info/entry_points.txt").write_text("[forerun]\nfussy = fussy\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Fussy(forerun.Proposer):
        """Repeats the last token, but fails on the request whose prompt has two tokens."""

        bad = None

        def check(self, called, slots):
            assert called != method or self.bad not in slots

        def add(self, admission):
            self.bad = admission.slot if admission.prompt_length == 2 else self.bad
            self.check("add", [admission.slot])

        def observe(self, observation):
            self.check("observe", [span.slot for span in observation.spans])

        def propose(self, proposal):
            self.check("propose", proposal.slots)
            return Draft.from_lists([token] for token in proposal.last_tokens)

        def remove(self, slot):
            self.check("remove", [slot])

    monkeypatch.setitem(sys.modules, "fussy", plugin(fussy=Fussy))
    rows = Rows(drafter({"method": "fussy"}))
    table = np.array([[1, 5, 8, 0, 0], [2, 2, 6, 0, 0], [3, 3, 3, 7, 9]])
    assert rows.propose([[5], [6], [7]], [2, 3, 4], table) == [[5], [6] * (method == "remove"), [7]]
    assert rows.propose([[8], [9]], [3, 5], table[[0, 2]]) == [[8], [9]]
    assert f"failed in {method}()" in caplog.text
