"""Each client library finishes a loop of two tool calls, on each API that it speaks, against a real server process."""

import asyncio
import itertools
import json
from typing import Literal

import pytest

from chat_families import model_for, tokenizer_of
from serving import KEY, serving
from support import save

PROMPT = "Get the weather in Paris, then the time in Paris, and tell me both."
MAX_TOKENS, TURNS = 200, 3


class Loop:
    """One conversation: its settings, its two tools and the calls made to them."""

    def __init__(self, url, api, stream):
        self.url, self.model, self.api, self.stream = url, "m", api, stream
        self.calls: list[str] = []

        def get_weather(city: Literal["Paris"]) -> str:
            """Get the weather in a city."""
            self.calls.append("get_weather")
            return "21 degrees and sunny"

        def get_time(city: Literal["Paris"]) -> str:
            """Get the time in a city."""
            self.calls.append("get_time")
            return "14:30"

        self.tools = {tool.__name__: tool for tool in (get_weather, get_time)}

    def choice(self) -> str:
        """The next turn's tool choice: a tool's name, and at last none."""
        return next((name for name in self.tools if name not in self.calls), "none")

    def specs(self, key: str) -> list[dict]:
        city = {"city": {"enum": ["Paris"]}}
        schema = {"type": "object", "properties": city, "required": ["city"], "additionalProperties": False}
        return [{"name": name, "description": f.__doc__, key: schema, "strict": True} for name, f in self.tools.items()]

    def openai(self):
        from openai import AsyncOpenAI

        return AsyncOpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def anthropic(self):
        from anthropic import AsyncAnthropic

        return AsyncAnthropic(base_url=self.url, api_key=KEY, max_retries=0)

    async def send(self, route, final: str, **request):
        """Sends a request with an official client, whose own helper puts a stream together."""
        if not self.stream:
            return await route.create(model=self.model, **request)
        async with route.stream(model=self.model, **request) as events:
            return await getattr(events, final)()


async def openai_chat(loop: Loop) -> str | None:
    route, history = loop.openai().chat.completions, [{"role": "user", "content": PROMPT}]
    tools = [{"type": "function", "function": spec} for spec in loop.specs("parameters")]
    for _ in range(TURNS):
        name = loop.choice()
        choice = {"type": "function", "function": {"name": name}} if name in loop.tools else name
        request = {"messages": history, "tools": tools, "tool_choice": choice, "max_completion_tokens": MAX_TOKENS}
        message = (await loop.send(route, "get_final_completion", temperature=0, **request)).choices[0].message
        if not message.tool_calls:
            return message.content
        history.append(message)
        for call in message.tool_calls:
            result = loop.tools[call.function.name](**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError("the model never answered")


async def openai_responses(loop: Loop) -> str | None:
    route, history = loop.openai().responses, [{"role": "user", "content": PROMPT}]
    tools = [{"type": "function", **spec} for spec in loop.specs("parameters")]
    for _ in range(TURNS):
        name = loop.choice()
        choice = {"type": "function", "name": name} if name in loop.tools else name
        request = {"input": history, "tools": tools, "tool_choice": choice, "max_output_tokens": MAX_TOKENS}
        reply = await loop.send(route, "get_final_response", temperature=0, **request)
        calls = [item for item in reply.output if item.type == "function_call"]
        if not calls:
            return reply.output_text
        history += reply.output
        for call in calls:
            result = loop.tools[call.name](**json.loads(call.arguments))
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    raise AssertionError("the model never answered")


async def anthropic_messages(loop: Loop) -> str | None:
    route, history = loop.anthropic().messages, [{"role": "user", "content": PROMPT}]
    for _ in range(TURNS):
        name = loop.choice()
        choice = {"type": "tool", "name": name} if name in loop.tools else {"type": name}
        request = {
            "messages": history,
            "tools": loop.specs("input_schema"),
            "tool_choice": choice,
            "max_tokens": MAX_TOKENS,
        }
        blocks = (await loop.send(route, "get_final_message", extra_body={"temperature": 0}, **request)).content
        calls = [block for block in blocks if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in blocks if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": c.id, "content": loop.tools[c.name](**c.input)} for c in calls
        ]
        history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    raise AssertionError("the model never answered")


def pydantic_model(loop: Loop):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if loop.api == "messages":
        # Under later API versions pydantic-ai leaves the temperature out.
        client = loop.anthropic().with_options(default_headers={"anthropic-version": "2023-06-01"})
        return AnthropicModel(loop.model, provider=AnthropicProvider(anthropic_client=client))
    kind = OpenAIChatModel if loop.api == "chat" else OpenAIResponsesModel
    return kind(loop.model, provider=OpenAIProvider(openai_client=loop.openai()))


async def pydantic_loop(loop: Loop) -> str:
    from pydantic_ai import Agent, UsageLimits

    def settings(_context) -> dict:
        name = loop.choice()
        return {"tool_choice": [name] if name in loop.tools else name, "max_tokens": MAX_TOKENS, "temperature": 0}

    async def drain(_context, events) -> None:
        async for _ in events:
            pass

    agent = Agent(pydantic_model(loop), tools=list(loop.tools.values()), model_settings=settings)
    limits = UsageLimits(request_limit=TURNS)
    return (await agent.run(PROMPT, usage_limits=limits, event_stream_handler=drain if loop.stream else None)).output


def langchain_model(loop: Loop, **options):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options |= {"model": loop.model, "api_key": KEY, "max_retries": 0, "streaming": loop.stream}
    if loop.api == "messages":
        return ChatAnthropic(base_url=loop.url, **options)
    return ChatOpenAI(base_url=f"{loop.url}/v1", use_responses_api=loop.api == "responses", **options)


async def langchain_loop(loop: Loop) -> str | None:
    model, history = langchain_model(loop, max_tokens=MAX_TOKENS, temperature=0), [("user", PROMPT)]
    for _ in range(TURNS):
        name = loop.choice()
        choice = {"type": "none"} if (name, loop.api) == ("none", "messages") else name
        reply = await model.bind_tools(list(loop.tools.values()), tool_choice=choice).ainvoke(history)
        if not reply.tool_calls:
            return reply.text
        history.append(reply)
        for call in reply.tool_calls:
            result = loop.tools[call["name"]](**call["args"])
            history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    raise AssertionError("the model never answered")


APIS = ("chat", "responses", "messages")
CLIENTS = [(openai_chat, "chat"), (openai_responses, "responses"), (anthropic_messages, "messages")]
CLIENTS += [(client, api) for client in (pydantic_loop, langchain_loop) for api in APIS]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A random model, which the tool choice and the schemas lead. Some rare bytes end its answers."""
    folder, tokenizer = tmp_path_factory.mktemp("agents"), tokenizer_of("mistral, as a list")
    flags = ["--no-warm-up", "--override-generation-config", json.dumps({"eos_token_id": list(range(235, 257))})]
    with serving(folder, save(folder / "model", model_for(tokenizer), tokenizer), *flags) as running:
        yield running


def test_each_client_finishes_a_loop_of_two_calls_streamed_and_not(server, monkeypatch):
    """It is one test so that only one worker imports the clients."""
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    for (client, api), stream in itertools.product(CLIENTS, (False, True)):
        answer = asyncio.run(client(loop := Loop(server.url, api, stream)))
        assert loop.calls == list(loop.tools) and answer, (client, api, stream)
