"""The assistant's message as it grows: its parts, and the events that every kind of stream is written from."""

import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["reasoning", "content", "call"]


@dataclass(eq=False)
class Part:
    """A run of reasoning or of text, or one call."""

    kind: Kind
    index: int  # among the message's parts
    number: int  # among those of its kind
    name: str = ""  # of the tool
    broken: bool = False  # the call was being streamed when it proved malformed, or was cut off
    key: str = field(default_factory=lambda: uuid.uuid4().hex[:24])  # what ids are made from
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.pieces)

    def as_call(self, arguments: str) -> dict[str, Any]:
        return {"id": f"call_{self.key}", "type": "function", "function": {"name": self.name, "arguments": arguments}}


class Event(NamedTuple):
    """A part opens, gains some text, or closes. One part is open at a time."""

    step: Literal["open", "text", "close"]
    part: Part
    text: str = ""


class Message:
    """Collects the parts of one reply."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.reasoning_tokens = 0
        self._counts = Counter[Kind]()
        self._open: Part | None = None
        self._events: list[Event] = []

    def open(self, kind: Kind, name: str = "") -> Part:
        self.close()
        self.parts.append(part := Part(kind, len(self.parts), self._counts[kind], name))
        self._counts[kind] += 1
        self._events.append(Event("open", part))
        self._open = part
        return part

    def add(self, kind: Kind, text: str) -> None:
        if text:
            part = self._open if self._open and self._open.kind == kind else self.open(kind)
            part.pieces.append(text)
            self._events.append(Event("text", part, text))

    def close(self) -> None:
        if self._open:
            self._events.append(Event("close", self._open))
        self._open = None

    def take_events(self) -> list[Event]:
        """Return the events since the last call, with a part's new text as one."""
        merged: list[tuple[Event, list[str]]] = []
        for event in self._events:
            if event.step == "text" and merged and merged[-1][0].step == "text":
                merged[-1][1].append(event.text)
            else:
                merged.append((event, [event.text]))
        self._events = []
        return [event._replace(text="".join(texts)) for event, texts in merged]

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call" and not part.broken]

    def text_of(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def as_openai(self) -> dict[str, Any]:
        """Return it as a message of OpenAI's chat completions, with vLLM's `reasoning`."""
        calls, reasoning = self.calls, self.text_of("reasoning")
        message: dict[str, Any] = {"role": "assistant", "content": self.text_of("content") or (None if calls else "")}
        message |= {"reasoning": reasoning} if reasoning else {}
        return message | ({"tool_calls": [call.as_call(call.text) for call in calls]} if calls else {})
