"""The queue of completions that have no slot."""

from collections import OrderedDict, deque
from itertools import islice

from forerun.core.scheduler.request import Completion, Request


class WaitingQueue:
    """Groups in order of arrival, each with its waiting completions. No operation scans the whole queue."""

    def __init__(self) -> None:
        self._groups: OrderedDict[object, deque[Completion]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, group: object) -> bool:
        return group in self._groups

    def add(self, request: Request) -> None:
        self._groups.setdefault(request.group, deque()).extend(request.completions)
        self._count += len(request.completions)

    def put_back(self, completion: Completion) -> None:
        """Put a preempted completion first in line."""
        self._groups.setdefault(completion.request.group, deque()).appendleft(completion)
        self._groups.move_to_end(completion.request.group, last=False)
        self._count += 1

    def remove(self, completion: Completion) -> None:
        completions = self._groups[completion.request.group]
        completions.remove(completion)
        self._count -= 1
        if not completions:
            del self._groups[completion.request.group]

    def oldest(self, count: int) -> list[Completion]:
        """The next completion of each of the first `count` groups."""
        return [completions[0] for completions in islice(self._groups.values(), count)]

    def newest(self, count: int) -> list[Completion]:
        """The same for the last `count` groups, still in order of arrival."""
        return [completions[0] for completions in islice(reversed(self._groups.values()), count)][::-1]
