"""The connections that carry rank 0's orders and the weights. They hold JSON and raw numbers, never code."""

import json
import socket
import struct
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from forerun.kernels.quantised import Quantised, Weight

_LENGTH = struct.Struct("!I")
_LONGEST = 1 << 24
# A machine that vanishes closes nothing, so a silent connection is probed, and given up after a minute.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 5}


def _encode(dtype: torch.dtype) -> dict[str, str]:
    return {"torch": str(dtype).removeprefix("torch.")}


def _decode(table: dict[str, Any]) -> Any:
    return getattr(torch, table["torch"]) if "torch" in table else table


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Channel:
    """A connection between rank 0 and another. It raises `OSError` once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name in _PROBES.keys() & dir(socket):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBES[name])

    def send(self, message: Any) -> None:
        data = json.dumps(message, default=_encode).encode()
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        self._fill(memoryview(header := bytearray(_LENGTH.size)))
        if (length := _LENGTH.unpack(header)[0]) > _LONGEST:
            raise ConnectionError("the other end is not a rank")
        self._fill(memoryview(data := bytearray(length)))
        return json.loads(data, object_hook=_decode)

    def send_weight(self, weight: Weight) -> None:
        """Send a tensor, or a quantised matrix as its plain values and its tensors."""
        fields = {"whole": weight} if isinstance(weight, Tensor) else vars(weight)
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        plain = {name: value for name, value in fields.items() if name not in tensors}
        self.send([plain, {name: [tensor.dtype, tensor.shape] for name, tensor in tensors.items()}])
        for tensor in tensors.values():
            self.socket.sendall(_bytes_of(tensor.cpu().contiguous()))

    def receive_weight(self) -> Weight:
        plain, layout = self.receive()
        tensors = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (dtype, shape) in layout.items()}
        for tensor in tensors.values():
            self._fill(_bytes_of(tensor))
        if not plain:
            return tensors["whole"]
        return Quantised(**plain | tensors | {"levels": plain["levels"] and tuple(plain["levels"])})

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self.socket.recv_into(buffer)):
                raise ConnectionError("the connection has closed")
            buffer = buffer[count:]

    def hang_up(self) -> None:
        """End the connection, which also wakes any thread that waits on it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
