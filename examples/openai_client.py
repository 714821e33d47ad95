"""Talk to `forerun serve`, with or without Ray, through OpenAI's client.    python openai_client.py URL [KEY]"""

import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=sys.argv[2] if sys.argv[2:] else "none")
model, messages = client.models.list().data[0].id, [{"role": "user", "content": "Is ice cold?"}]

for chunk in client.chat.completions.create(model=model, messages=messages, max_tokens=24, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)

schema = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema | {"additionalProperties": False}}}
reply = client.chat.completions.create(model=model, messages=messages, response_format=form)
print("\n" + reply.choices[0].message.content, reply.metrics)
