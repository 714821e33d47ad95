"""Step the engine from your own loop, and then from asyncio.    python own_loop.py MODEL"""

import asyncio
import sys

import forerun

QUESTIONS = ["Name three rivers.", "Count to five."]
PARAMS = forerun.SamplingParams(temperature=0, max_tokens=24)

with forerun.Engine(sys.argv[1]) as engine:
    for question in QUESTIONS:
        engine.add_request(question, engine.chat_prompt([{"role": "user", "content": question}]), PARAMS)
    while engine.has_unfinished_requests():
        for result in engine.step():
            if result.finished:
                print(result.request_id, repr(result.outputs[0].text))


async def ask(engine: forerun.AsyncEngine, question: str) -> None:
    prompt = await engine.chat_prompt([{"role": "user", "content": question}])
    async for result in engine.generate(prompt, PARAMS):  # each holds all the text so far
        if result.finished:
            print(question, repr(result.outputs[0].text))


async def main() -> None:
    async with forerun.AsyncEngine(sys.argv[1]) as engine:
        await asyncio.gather(*(ask(engine, question) for question in QUESTIONS))


asyncio.run(main())
