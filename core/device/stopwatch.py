"""Times the parts of a step, though a GPU may do a part's work long after the host has moved on."""

import time
from typing import Any

import torch


class Stopwatch:
    """Splits the time since `start` into laps, and never waits for the device.

    With events, a lap ends when the device has done what the host queued during it. That is known only once the host
    has waited for later work; until then, the host's own time stands in.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._times: list[float] = []  # on the host, at the start and at each lap's end
        self._events: list[Any] | None = None  # likewise

    def start(self, queues: bool) -> None:
        """Start on an idle device. Events cost time, so they are used only if a lap `queues` work and leaves it."""
        self._times, self._events = [], [] if queues and self._device.type == "cuda" else None
        self.lap()

    def lap(self) -> int:
        """End a lap, and return its number."""
        if self._events is not None:
            self._events.append(event := torch.cuda.Event(enable_timing=True))
            event.record(torch.cuda.current_stream(self._device))
        self._times.append(time.perf_counter())
        return len(self._times) - 1

    def _end_of(self, lap: int) -> float:
        """When a lap ended, by the host's clock."""
        if lap and self._events and self._events[lap].query():
            return self._times[0] + self._events[0].elapsed_time(self._events[lap]) / 1e3
        return self._times[lap]

    def seconds(self, lap: int) -> float:
        began = self._end_of(lap - 1)
        seconds = self._end_of(lap) - began
        if self._times[lap] <= began:  # the host was done while the device was still on earlier laps
            return max(seconds, self._times[lap] - self._times[lap - 1])
        return seconds

    def split(self) -> tuple[float, float]:
        """Return the seconds that all laps took, and those since."""
        now, end = time.perf_counter(), self._end_of(len(self._times) - 1)
        return end - self._times[0], now - end
