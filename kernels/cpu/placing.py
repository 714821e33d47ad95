"""Where rows lie in the KV cache: a pass's inputs and masks, and the copy of an accepted path's keys and values."""

from torch import Tensor

from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.native import Pointer, at, flags, floats, halves, ints, kernel, unpack
from forerun.kernels.interface import BLOCK, COLUMNS, AttentionMetadata, DraftTensors, Pages, cdiv, strided

_NUMBERS = 4096  # how many of a cache entry's numbers one task copies


def prepare(rows: AttentionMetadata, nodes: DraftTensors | None, skip: int, ids: Tensor | None) -> Job:
    lengths, tokens, parents = (nodes.lengths, nodes.tokens, nodes.parents) if nodes else (None, None, None)
    draft = (lengths, *strided(tokens), *strided(parents), skip)
    columns = (rows.slots, rows.positions, rows.entries, rows.first, rows.seen, rows.ends)
    rest = (ids, rows.tree, rows.tree.shape[1], len(rows.block_table) - 1)
    return Job(prepare_task, len(rows.segments), (rows.segments, *draft, *columns, *rest))


@kernel
def prepare_task(arguments: Pointer, request: int, scratch: Pointer) -> None:
    segments, lengths, tokens, token_stride, parents, parent_stride, skip = unpack(arguments, 7)
    slots, positions, entries, firsts, seens, ends, ids, tree, width, no_slot = unpack(at(arguments, 7), 10)
    begin, size, slot, entry, count, first = unpack(at(ints(segments), request * COLUMNS), 6)
    length = ints(lengths)[request] if lengths else 0
    for row in range(begin, begin + size):
        committed = row - begin < count
        node = skip + row - begin - count
        drafted = not committed and node < length
        own = entry + row - begin if committed else entry + count + node
        position, seen = own - first, own + 1
        for j in range(width):
            flags(tree)[row * width + j] = 0
        if drafted and parents:
            above, seen = node, entry + count
            position = seen - first - 1
            while above >= 0:
                flags(tree)[row * width + above] = 1
                above, position = ints(parents)[request * parent_stride + above], position + 1
        if ids and not committed:
            ints(ids)[row] = ints(tokens)[request * token_stride + node] if drafted and tokens else 0
        valid = committed or drafted
        ints(slots)[row] = slot if valid else no_slot
        ints(positions)[row], ints(entries)[row], ints(firsts)[row] = position * valid, own * valid, first * valid
        ints(seens)[row], ints(ends)[row] = seen * valid, (entry + count + length) * valid


def copy_accepted_kv(pages: Pages, segments: Tensor, path: Tensor, lengths: Tensor) -> Job:
    cache = (*strided(pages.data), pages.starts, pages.steps, len(pages.starts), *strided(pages.block_table))
    tasks = len(path) * cdiv(len(pages.starts), _NUMBERS)
    return Job(
        copy_accepted_kv_task, tasks, (*cache, segments, *strided(path), lengths.contiguous(), pages.data.itemsize)
    )


@kernel
def copy_accepted_kv_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    data, stride, starts, steps, numbers, table, table_stride, segments, path, width, lengths = unpack(arguments, 11)
    size = arguments[11]
    parts = (numbers + _NUMBERS - 1) // _NUMBERS
    request, begin = task // parts, task % parts * _NUMBERS
    _, _, slot, entry, count = unpack(at(ints(segments), request * COLUMNS), 5)
    pages = at(ints(table), slot * table_stride)
    # A path's nodes ascend, so no entry is overwritten before it has been read.
    for depth in range(ints(lengths)[request]):
        old, new = entry + count + ints(path)[request * width + depth], entry + count + depth
        if old != new:
            source, target = data + size * pages[old // BLOCK] * stride, data + size * pages[new // BLOCK] * stride
            for i in range(begin, min(begin + _NUMBERS, numbers)):
                start, step = ints(starts)[i], ints(steps)[i]
                if size == 4:
                    floats(target)[start + new % BLOCK * step] = floats(source)[start + old % BLOCK * step]
                else:
                    halves(target)[start + new % BLOCK * step] = halves(source)[start + old % BLOCK * step]
