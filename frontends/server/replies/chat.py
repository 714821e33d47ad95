"""The reply to a chat request."""

from functools import partial

from forerun.core.api.outputs import RequestOutput, TokenLogprobs
from forerun.core.chat.reply.message import Message
from forerun.frontends.server.bodies import ChatBody
from forerun.frontends.server.replies.base import Json
from forerun.frontends.server.replies.choices import Choice, ChoicesReply, best, finite


def _delta(message: Message) -> Json:
    """Return what is new in a message."""
    texts, calls = {"content": ""}, list[Json]()
    for step, part, text in message.take_events():
        if part.kind != "call":
            texts |= {part.kind: texts.get(part.kind, "") + text} if text else {}
        elif step == "open":
            calls.append({"index": part.number, **part.as_call("")})
        elif text:
            calls += [] if calls else [{"index": part.number, "function": {"arguments": ""}}]
            calls[-1]["function"]["arguments"] += text
    return {**texts, "tool_calls": calls} if calls else texts


class ChatReply(ChoicesReply):
    """The reply to a chat request."""

    _prefix = "chatcmpl"
    _kinds = ("chat.completion", "chat.completion.chunk")
    _body: ChatBody

    def _echoed(self, text: str | None, ids: list[int]) -> str:
        return self._body.echoed()

    def _entry(self, row: TokenLogprobs, token: int) -> Json:
        data = self._vocabulary.bytes_of(token)
        return {"token": self._name(token), "logprob": finite(row[token].logprob), "bytes": list(data)}

    def _row(self, row: TokenLogprobs, token: int) -> Json:
        likeliest = [self._entry(row, one) for one in best(row, self._body.top_logprobs)]
        return self._entry(row, token) | {"top_logprobs": likeliest}

    def _has_text(self, index: int) -> bool:
        return self._readers[index].message.has_events

    def _piece(self, first: RequestOutput, choice: Choice) -> Json:
        body, parsed = self._body, self._readers[choice.index].message
        message = _delta(parsed) if body.stream else parsed.as_openai()
        if not choice.begun:
            echoed = body.echoed()
            message = (
                {"role": "assistant"} | message | ({"content": echoed + (message["content"] or "")} if echoed else {})
            )
        if (reasoning := message.pop("reasoning", None)) and body.include_reasoning:
            message["reasoning_content" if body.reasoning_format == "deepseek" else "reasoning"] = reasoning
        called = {"finish_reason": "tool_calls"} if choice.finish_reason == "stop" and parsed.calls else {}
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [partial(self._row, *pair) for pair in zip(choice.rows, choice.tokens, strict=True)]}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs, **called}

    def _about_prompt(self) -> Json:
        text = {"prompt_text": self._first[0].prompt} if self._body.return_prompt_text else {}
        return self._prompt_fields(self._first[0]) | text
