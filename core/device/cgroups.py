"""The limits that Linux's control groups, of version 1 or 2, put on this process, as in a container."""

from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")

_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_USAGES = ("memory.current", "memory.usage_in_bytes")
# What the kernel takes back when memory is short, in version 2 and then in version 1. Shared memory is not among it.
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in those of the files that exist. A limit that is not set reads "max" or -1, and is left out."""
    return [int(word) for file in files for word in _read(group / file).split() if word.isdecimal()]


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's group, and of each one around it, as their limits all apply."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        top = MOUNT / controller if controllers else MOUNT  # version 2 has one tree for all controllers
        parts = [part for part in name.split("/") if part not in ("", "..")]
        # A container may be shown only its own part of the tree, though the name starts from the host's root.
        while parts and not top.joinpath(*parts).is_dir():
            del parts[0]
        yield from (top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def cpu_quotas() -> Iterator[float]:
    """Yield each limit on processor time, in cores."""
    for group in _groups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if period:
                yield quota / period


def memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each limit on memory, with how much of it can still be had, in bytes."""
    for group in _groups("memory"):
        if limits := _numbers(group, *_LIMITS):
            words = _read(group / "memory.stat").split()
            counts = dict(zip(words[::2], map(int, words[1::2]), strict=False))
            names = _RECLAIMABLE_V1 if counts.keys() & _RECLAIMABLE_V1 else _RECLAIMABLE
            held = sum(_numbers(group, *_USAGES)) - sum(counts.get(name, 0) for name in names)
            yield min(limits), max(min(limits) - max(held, counts.get("anon", 0)), 0)
