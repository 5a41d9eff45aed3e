"""The buffer in which a CPU's workers claim their work; see `kernels/affinity.py`. Each virtual machine has its own."""

from __future__ import annotations

from ortkiln.backends.iree.kernels.affinity import BOARD_BYTES
from ortkiln.backends.iree.lower.commands import BUFFER, Place
from ortkiln.backends.iree.mlir import Code

BOARD_GLOBAL = f"""
util.global private @board : {BUFFER}
util.initializer {{
  %zero = arith.constant 0 : index
  %word = arith.constant 4 : index
  %bytes = arith.constant {BOARD_BYTES} : index
  %none = arith.constant 0 : i32
  %any = arith.constant -1 : i64
  %device = hal.devices.get %zero : !hal.device
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %type = hal.memory_type<"HostVisible|DeviceLocal"> : i32
  %usage = hal.buffer_usage<"Transfer|DispatchStorage|Mapping"> : i32
  %board = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%type) usage(%usage)
      : {BUFFER}{{%bytes}}
  scf.for %at = %zero to %bytes step %word {{
    hal.buffer.store<%board : {BUFFER}>[%at] value(%none : i32)
  }}
  util.global.store %board, @board : {BUFFER}
  util.return
}}"""


def board_row(code: Code, row: int) -> Place:
    """As a place that a dispatch writes, so that two which share it never overlap."""
    return Place(code.pure(f"util.global.load immutable @board : {BUFFER}", opaque=BUFFER), ("board", row))
