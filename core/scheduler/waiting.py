"""The queue of completions that have no slot."""

from collections import OrderedDict, deque
from itertools import islice

from forerun.core.scheduler.request import Completion, Request


class WaitingQueue:
    """Requests in order of arrival, each with its waiting completions. No operation scans the whole queue."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, deque[Completion]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, request: Request) -> bool:
        return request in self._requests

    def add(self, request: Request) -> None:
        self._requests[request] = deque(request.completions)
        self._count += len(request.completions)

    def put_back(self, completion: Completion) -> None:
        """Put a preempted completion first in line."""
        self._requests.setdefault(completion.request, deque()).appendleft(completion)
        self._requests.move_to_end(completion.request, last=False)
        self._count += 1

    def remove(self, completion: Completion) -> None:
        completions = self._requests[completion.request]
        completions.remove(completion)
        self._count -= 1
        if not completions:
            del self._requests[completion.request]

    def oldest(self, count: int) -> list[Completion]:
        """The next completion of each of the first `count` requests."""
        return [completions[0] for completions in islice(self._requests.values(), count)]

    def newest(self, count: int) -> list[Completion]:
        """The same for the last `count` requests, still in order of arrival."""
        return [completions[0] for completions in islice(reversed(self._requests.values()), count)][::-1]
