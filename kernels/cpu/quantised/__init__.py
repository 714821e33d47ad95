"""Jobs on quantised matrices, which stay at their size. Each coding's tasks are compiled when it is first met."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor
from torch.nn import functional

from forerun.kernels.cpu import machine
from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.quantised import requantise, tasks
from forerun.kernels.cpu.quantised.layout import PANEL, PLANE_BYTES, Layout
from forerun.kernels.cpu.quantised.target import Target
from forerun.kernels.interface import Matrix, QuantisedMatrix, cdiv, strided
from forerun.kernels.quantised import QUANT_BLOCK, Coding, Quantised, Weight, stored_alike

HOST = Target(binding.get_process_triple(), machine.NAME, machine.FEATURES)
_BAND_BYTES = 192 << 10  # of rounded rows that stay in the cache while the weights stream past
_FEWEST_BAND_ROWS, _MOST_BAND_ROWS = 24, 96
_TILES = 12  # a band's rows are a multiple of this, which leaves few tiles part full


@global_compiler_lock
def _machine_code(module: ir.Module, target: Target) -> tuple[dict[str, int], Any]:
    """Each task's address, and what keeps its code in memory."""
    processor = binding.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, 3, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), processor)
    engine.finalize_object()
    return {one.name: engine.get_function_address(one.name) for one in module.functions if one.blocks}, engine


@functools.cache
def _compiled(coding: Coding, target: Target) -> tuple[dict[str, int], Any]:
    return _machine_code(tasks.build(Layout(coding, target)), target)


@functools.cache
def _requantiser(dtype: torch.dtype, target: Target) -> tuple[dict[str, int], Any]:
    return _machine_code(requantise.build(target, dtype), target)


def _job(task: Callable[..., None], coding: Coding, count: int, arguments: Any, scratch: int = 0) -> Job:
    return Job(_compiled(coding, HOST)[0][task.__name__], count, arguments, scratch)


def pack_together(weights: Sequence[Weight]) -> TypeGuard[Sequence[Quantised]]:
    """Whether `pack` can fuse these matrices as they are, which saves the copy that would join them."""
    alike = all(isinstance(one, Quantised) and stored_alike(one, weights[0]) for one in weights)
    return alike and not any(len(one) % PANEL for one in weights[:-1])


def pack(
    weights: Sequence[Quantised], bias: Tensor | None, allocate: Callable[..., Tensor]
) -> tuple[QuantisedMatrix, list[Job]]:
    """Return one matrix, and the jobs that fill in its codes. `allocate(shape, dtype)` must give zeros."""
    first, outputs, inputs = weights[0], sum(map(len, weights)), weights[0].shape[1]
    panels, blocks = cdiv(outputs, PANEL), inputs // QUANT_BLOCK
    packed = {"codes": allocate((panels, blocks, first.bits, PLANE_BYTES), torch.uint8)}
    for name, table in first.tensors().items():
        if name != "codes":
            packed[name] = allocate((panels, table.shape[1], PANEL), table.dtype)
    jobs, start = [], 0
    for weight in weights:
        whole, rest = divmod(len(weight), PANEL)
        for name, table in weight.tensors().items():
            if name != "codes":
                lanes = packed[name][start : start + cdiv(len(weight), PANEL)].transpose(1, 2)
                lanes[:whole] = table[: whole * PANEL].unflatten(0, (whole, PANEL))
                lanes[whole:, :rest] = table[whole * PANEL :]
        arguments = (weight.codes.cpu().contiguous(), len(weight), blocks, packed["codes"][start:])
        jobs.append(_job(tasks.pack, first.coding, cdiv(len(weight), PANEL), arguments))
        start += whole
    order = None if first.order is None else first.order.to("cpu", torch.int64).contiguous()
    groups = dataclasses.replace(first, order=order, **packed)  # type: ignore[arg-type]
    bias = None if bias is None else functional.pad(bias.cpu().float(), (0, panels * PANEL - outputs)).clone()
    return QuantisedMatrix(groups.codes, bias, outputs, inputs, coding=first.coding, groups=groups), jobs


def in_4_bits(matrix: Matrix, importance: Tensor, allocate: Callable[..., Tensor]) -> tuple[QuantisedMatrix, Job]:
    """Return a rounded copy of a packed matrix of floats, and the job that fills it in."""
    coding, panels, blocks = requantise.CODING, cdiv(matrix.outputs, PANEL), matrix.inputs // QUANT_BLOCK
    codes = allocate((panels, blocks, coding.bits, PLANE_BYTES), torch.uint8)
    scales = allocate((panels, blocks, PANEL), coding.scales)
    groups = Quantised(codes, coding.bits, coding.group, scales, coding.zero, coding.levels)
    [task] = _requantiser(matrix.data.dtype, HOST)[0].values()
    job = Job(task, panels, (matrix.data, importance.float().contiguous(), blocks, codes, scales), requantise.SCRATCH)
    return QuantisedMatrix(codes, matrix.bias, matrix.outputs, matrix.inputs, coding=coding, groups=groups), job


def tables(matrix: QuantisedMatrix) -> tuple[Tensor | None, ...]:
    return matrix.groups.scales, matrix.groups.mins, matrix.groups.super_scales, matrix.groups.super_mins


def lookup(matrix: QuantisedMatrix, ids: Tensor, out: Tensor) -> Job:
    assert matrix.groups.order is None, "an embedding's columns are never reordered"
    arguments = (matrix.data, matrix.inputs // QUANT_BLOCK, *tables(matrix), ids, *strided(out))
    return _job(tasks.lookup, matrix.coding, len(ids), arguments)


def row_bytes(matrix: QuantisedMatrix) -> int:
    """The size of a rounded row of inputs."""
    return matrix.inputs // QUANT_BLOCK * tasks.record_bytes(matrix.coding)


def linear(x: Tensor, matrix: QuantisedMatrix, out: Tensor, workspace: Callable[[int], Tensor]) -> list[Job]:
    """Round `x` into `workspace(bytes)`, and then multiply."""
    count, blocks = len(x), matrix.inputs // QUANT_BLOCK
    bands = cdiv(count, min(max(_BAND_BYTES // row_bytes(matrix), _FEWEST_BAND_ROWS), _MOST_BAND_ROWS))
    height = cdiv(count, (bands or 1) * _TILES) * _TILES or 1
    bands = cdiv(count, height)
    banding = (workspace(count * row_bytes(matrix)), count, height, blocks)
    rounding = (*strided(x), matrix.groups.order, *banding)
    product = (matrix.data, *tables(matrix), matrix.bias, matrix.outputs, *strided(out), *banding)
    return [
        _job(tasks.round_rows, matrix.coding, bands * cdiv(blocks, tasks.ROUNDED_BLOCKS), rounding, QUANT_BLOCK),
        _job(tasks.multiply, matrix.coding, bands * cdiv(matrix.outputs, PANEL), product, height * PANEL),
    ]
