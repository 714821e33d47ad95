"""A reply in the form of OpenAI's Responses API."""

import itertools
import json
from typing import Any

from forerun.core.chat.reply.message import Event, Part
from forerun.frontends.server import wire
from forerun.frontends.server.bodies.responses import ResponsesBody
from forerun.frontends.server.bodies.translated import packed
from forerun.frontends.server.replies.base import Json, Reply

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "tool_choice", "user"}


def _custom_input(call: Part) -> str:
    """A custom tool is offered as a function of one string."""
    values = [] if call.broken else list(json.loads(call.text).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else call.text


class ResponsesReply(Reply):
    """One response, whose items are the parts of the model's reply."""

    def __init__(self, request: ResponsesBody, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._request, self._numbers = request, itertools.count()
        self._has_ended = False

    def _is_custom(self, part: Part) -> bool:
        return part.kind == "call" and self._request.named[part.name].tool.type == "custom"

    def _content(self, part: Part, text: str) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text * self._request.include_reasoning}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _item(self, part: Part, whole: bool) -> Json:
        is_cut = part.broken or (self._is_cut and part.kind != "call" and part is self._readers[0].message.parts[-1])
        status = {"status": "in_progress" if not whole else "incomplete" if is_cut else "completed"}
        if part.kind == "call":
            tool, namespace = self._request.named[part.name]
            call = {"call_id": f"call_{part.key}", "name": tool.name, **status}
            call |= {"namespace": namespace} if namespace else {}
            if self._is_custom(part):
                given = _custom_input(part) if whole else ""
                return {"id": f"ctc_{part.key}", "type": "custom_tool_call", **call, "input": given}
            return {"id": f"fc_{part.key}", "type": "function_call", **call, "arguments": part.text if whole else ""}
        content = {"content": [self._content(part, part.text)] if whole else [], **status}
        if part.kind == "reasoning":
            is_asked = whole and "reasoning.encrypted_content" in self._request.include
            opaque = packed(part.text) if is_asked else None
            return {"id": f"rs_{part.key}", "type": "reasoning", "summary": [], "encrypted_content": opaque, **content}
        return {"id": f"msg_{part.key}", "type": "message", "role": "assistant", **content}

    @property
    def _is_cut(self) -> bool:
        return bool(self._latest) and self._latest[0].outputs[0].finish_reason == "length"

    def _response(self, status: str = "in_progress") -> Json:
        request, params = self._request, self._params
        response = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "model": self._model}
        response |= request.model_dump(include=_ECHOED) | {"temperature": params.temperature, "top_p": params.top_p}
        response |= {"tools": [], "text": {"format": {"type": "text"}}}
        response |= request.model_dump(include={"tools", "text"}, exclude_unset=True, by_alias=True)
        return response | {
            "status": status,
            "store": False,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def whole(self) -> Json:
        counts = self._counts()
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.written,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.written,
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if self._is_cut else {}
        items = [self._item(part, True) for part in self._readers[0].message.parts]
        return self._response("completed") | {"output": items, "usage": usage, **cut}

    def _written(self, events: list[tuple[str, Json]]) -> bytes:
        numbered = [{"type": f"response.{kind}", "sequence_number": next(self._numbers), **one} for kind, one in events]
        return wire.named_events(numbered)

    def opening(self) -> bytes:
        return self._written([(kind, {"response": self._response()}) for kind in ("created", "in_progress")])

    def _within_call(self, event: Event) -> list[tuple[str, Json]]:
        step, part, text = event
        if step != "close":
            return [("function_call_arguments.delta", {"delta": text})] if text and not self._is_custom(part) else []
        if self._is_custom(part):
            text = _custom_input(part)
            return [("custom_tool_call_input.delta", {"delta": text}), ("custom_tool_call_input.done", {"input": text})]
        name = self._request.named[part.name].tool.name
        return [("function_call_arguments.done", {"name": name, "arguments": part.text})]

    def _within_text(self, event: Event) -> list[tuple[str, Json]]:
        step, part, text = event
        content = self._content(part, part.text if step == "close" else text)
        kind, scores = content["type"], {key: content[key] for key in content.keys() & {"logprobs"}}
        if step == "open":
            return [("content_part.added", {"part": content})]
        if step == "text":
            return [(f"{kind}.delta", {"delta": text, **scores})] * bool(content["text"])
        return [(f"{kind}.done", {"text": content["text"], **scores}), ("content_part.done", {"part": content})]

    def _translated(self, event: Event) -> list[tuple[str, Json]]:
        part, is_call = event.part, event.part.kind == "call"
        place = {"output_index": part.index}
        within = place | {"item_id": self._item(part, False)["id"]} | ({} if is_call else {"content_index": 0})
        events = [(kind, within | one) for kind, one in (self._within_call if is_call else self._within_text)(event)]
        if event.step == "open":
            return [("output_item.added", place | {"item": self._item(part, False)}), *events]
        if event.step == "close":
            events.append(("output_item.done", place | {"item": self._item(part, True)}))
        return events

    def events(self, number: int) -> bytes:
        events = [one for event in self._readers[0].message.take_events() for one in self._translated(event)]
        self._has_ended = self._latest[0].finished
        if self._has_ended:
            events.append(((response := self.whole())["status"], {"response": response}))
        return self._written(events)

    def ping(self) -> bytes:
        """Codex gives up on a stream without events, and a comment is not one."""
        return b"" if self._has_ended else self._written([("in_progress", {"response": self._response()})])

    def failure(self, error: Exception) -> bytes:
        """The official client raises at the first of these events, and Codex reads the second."""
        said = wire.error_body(error)["error"]
        cause = {
            "code": "server_error" if wire.status_of(error) >= 500 else "invalid_prompt",
            "message": said["message"],
        }
        event = {"type": "error", "sequence_number": next(self._numbers), **cause, "param": None, "error": said}
        return wire.named_events([event]) + self._written(
            [("failed", {"response": self._response("failed") | {"error": cause}})]
        )
