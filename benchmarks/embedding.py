"""Times the server against the Python API, and `custom_generate` against transformers' own loop, prompt by prompt."""

import argparse
import re
import subprocess
import sys
import time

import openai
import transformers

import forerun
from forerun.frontends.bench.builtin import PROMPTS


def server(model: str, chats: list[list[dict[str, str]]], max_tokens: int) -> None:
    command = [sys.executable, "-m", "forerun", "serve", "--model", model, "--port", "0"]
    totals = {"Python API": [0.0, 0.0], "HTTP": [0.0, 0.0]}
    with (
        forerun.Engine(model, share_history=False) as engine,
        subprocess.Popen(command, stderr=subprocess.PIPE) as process,
    ):
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(rb"http://\S+", line))).decode()
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            options = {"temperature": 0, "max_tokens": max_tokens}
            for chat in chats:
                engine.add_request("0", engine.chat_prompt(chat), forerun.SamplingParams(**options))
                steps = []
                while engine.has_unfinished_requests():
                    steps += [(time.perf_counter(), len(result.outputs[0].token_ids)) for result in engine.step()]
                stream = client.chat.completions.create(model=model, messages=chat, stream=True, **options)
                arrivals = [time.perf_counter() for _ in stream]
                for total, seconds in zip(
                    totals.values(), (steps[-1][0] - steps[0][0], arrivals[-1] - arrivals[0]), strict=True
                ):
                    total[:] = total[0] + steps[-1][1] - 1, total[1] + seconds
        finally:
            process.terminate()
    for name, (tokens, seconds) in totals.items():
        print(f"{name}: {tokens / seconds:.1f} tokens per second after the first")


def in_transformers(name: str, chats: list[list[dict[str, str]]], max_tokens: int, dtype: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer, seconds, same = transformers.AutoTokenizer.from_pretrained(name), [], 0
    for chat in chats:
        batch, outputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"), []
        for options in ({}, {"custom_generate": forerun.custom_generate}):
            start = time.perf_counter()
            outputs.append(model.generate(**batch, max_new_tokens=max_tokens, do_sample=False, **options).tolist())
            seconds.append(time.perf_counter() - start)
        same += outputs[0] == outputs[1]
    theirs, ours = seconds[::2], seconds[1::2]
    print(
        f"custom_generate in {model.dtype}: {sum(theirs[1:]) / sum(ours[1:]):.2f} times as fast, and "
        f"{theirs[0] / ours[0]:.2f} in the first call, which copies the weights; {same} of {len(chats)} the same"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    chats = [[{"role": "user", "content": text}] for _, text in PROMPTS]
    server(args.model, chats[:18], 96)
    for dtype in ("float32", "auto"):
        in_transformers(args.model, chats[:4], 64, dtype)


if __name__ == "__main__":
    main()
