"""Runs a job in vLLM's own engine, and is the plugin that watches it. vLLM patches torch, so it gets a process."""

import json
import random
import sys
from pathlib import Path

from pydantic import BaseModel

import forerun


class Spy(forerun.Proposer):
    """Knows each request's whole text, drafts a random part of it right, and logs every call."""

    class Options(BaseModel):
        texts: list[list[int]]
        log: str

    class RequestOptions(BaseModel):
        spy_silent: bool = False

    def __init__(self, setup):
        super().__init__(setup)
        self.seen = {}
        self.log("start", None)

    def log(self, call, slot, **details):
        with open(self.options.log, "a") as file:
            print(json.dumps({"call": call, "slot": slot} | details), file=file)

    def prepare_request(self, arrival):
        return None if arrival.options.spy_silent else True

    def add(self, admission):
        self.seen[admission.slot] = []
        sizes = {"prompt_length": admission.prompt_length, "max_length": admission.max_length}
        self.log(
            "add", admission.slot, id=admission.request_id, params=admission.params.model_dump(mode="json"), **sizes
        )

    def remove(self, slot):
        self.log("remove", slot)

    def observe(self, observation):
        for span in observation.spans:
            self.seen[span.slot] += span.new_tokens
            self.log("observe", span.slot, tokens=span.new_tokens)

    def propose(self, proposal):
        drafts, rng = [], random.SystemRandom()  # so that two ranks would disagree
        for slot, limit in zip(proposal.slots, proposal.limits, strict=True):
            seen = self.seen[slot]
            rest = next((text[len(seen) :] for text in self.options.texts if text[: len(seen)] == seen), [])
            right = rest[: rng.randint(0, limit)]
            drafts.append((right + [abs(token - 1) for token in rest[len(right) :][: rng.randint(0, 1)]])[:limit])
            self.log("propose", slot, right=len(right))
        return forerun.Draft.from_lists(drafts)


@forerun.hookimpl
def register_proposers(register):
    register("spy", Spy)


def refusal(vllm, engine, config):
    try:
        vllm.EngineArgs(**engine | {"speculative_config": config}).create_engine_config()
    except ValueError as error:
        return str(error)


def main(path):
    import vllm

    job = json.loads(path.read_text())
    refusals = [refusal(vllm, job["engine"], config) for config in job["wrong_configs"]]
    llm = vllm.LLM(**job["engine"], disable_log_stats=False)
    results = []
    for batch in job["batches"]:
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch]
        outputs = llm.generate(prompts, [vllm.SamplingParams(**params) for _, params in batch], use_tqdm=False)
        counts = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
        replies = [list(output.outputs[0].token_ids) for output in outputs]
        results.append({"ids": [output.request_id for output in outputs], "replies": replies, "counts": counts})
    path.with_suffix(".out").write_text(json.dumps({"refusals": refusals, "batches": results}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
