"""A reply in the form of Anthropic's Messages API."""

import json
import sys
from typing import Any

from forerun.core.chat.reply.message import Event, Part
from forerun.frontends.server import wire
from forerun.frontends.server.bodies.messages import MessagesBody
from forerun.frontends.server.bodies.translated import packed
from forerun.frontends.server.replies.base import Json, Reply

_DELTAS = {"content": ("text_delta", "text"), "reasoning": ("thinking_delta", "thinking")}
_DELTAS |= {"call": ("input_json_delta", "partial_json")}


def _finite(number: str) -> float:
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


class MessagesReply(Reply):
    """One message, whose blocks are the parts of the model's reply."""

    def __init__(self, request: MessagesBody, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._most = request.max_tokens
        self._shows_thinking = request.include_reasoning and not (
            request.thinking and request.thinking.display == "omitted"
        )

    def _signature(self, part: Part) -> str:
        return packed("" if self._shows_thinking else part.text)

    def _block(self, part: Part, whole: bool) -> Json:
        text = part.text if whole else ""
        if part.kind == "call":
            given = json.loads(text, parse_float=_finite) if whole else {}
            return {"type": "tool_use", "id": f"toolu_{part.key}", "name": part.name, "input": given}
        if part.kind == "content":
            return {"type": "text", "text": text}
        return {"type": "thinking", "thinking": text * self._shows_thinking, "signature": self._signature(part) * whole}

    def _usage(self) -> Json:
        counts = self._counts()
        usage = {"input_tokens": counts.prompt - counts.cached, "output_tokens": counts.written}
        usage |= {"cache_read_input_tokens": counts.cached, "cache_creation_input_tokens": 0}
        return usage | {"output_tokens_details": {"thinking_tokens": counts.reasoning}}

    def _stop(self) -> Json:
        [output] = self._latest[0].outputs
        if output.finish_reason != "stop":
            is_full = self._most is not None and self._counts().written < self._most
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}
        if self._readers[0].message.calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        sequence = output.stop_reason if isinstance(output.stop_reason, str) else None
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}

    def _message(self, blocks: list[Json]) -> Json:
        message = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._model}
        return message | {"content": blocks, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def whole(self) -> Json:
        return self._message([self._block(part, True) for part in self._readers[0].message.parts]) | self._stop()

    def opening(self) -> bytes:
        return wire.named_events([{"type": "message_start", "message": self._message([])}])

    def _translated(self, event: Event) -> list[Json]:
        step, part, text = event
        place, (kind, key) = {"index": part.index}, _DELTAS[part.kind]
        if step == "open":
            return [{"type": "content_block_start", **place, "content_block": self._block(part, False)}]
        delta = {"type": "content_block_delta", **place}
        if step == "text":
            return [delta | {"delta": {"type": kind, key: text}}] * (part.kind != "reasoning" or self._shows_thinking)
        stop = {"type": "content_block_stop", **place}
        if part.kind != "reasoning":
            return [stop]
        return [delta | {"delta": {"type": "signature_delta", "signature": self._signature(part)}}, stop]

    def events(self, number: int) -> bytes:
        events = [one for event in self._readers[0].message.take_events() for one in self._translated(event)]
        if self._latest[0].finished:
            events += [
                {"type": "message_delta", "delta": self._stop(), "usage": self._usage()},
                {"type": "message_stop"},
            ]
        return wire.named_events(events)

    def ping(self) -> bytes:
        return wire.named_events([{"type": "ping"}])

    def failure(self, error: Exception) -> bytes:
        return wire.named_events([wire.error_body(error, wire.ANTHROPIC_ROUTE)])
