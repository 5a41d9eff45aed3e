"""Metal's host programs, run on Vulkan beside a mock of the staging buffer in IREE's Metal driver."""

from dataclasses import replace

import numpy as np
import pytest

from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.gpu import module
from ortkiln.backends.gpu.discovery import list_gpus
from ortkiln.backends.iree.extension import iree
from ortkiln.backends.iree.signals import SignalSink

MOST_QUEUED = 8
NESTED = """
g (float[4, 4] x, int64 outer, int64 inner, bool which) => (float[4, 4] y) {
    a = Softmax(x)
    b = Loop(outer, "", a) <body = outside (int64 i, bool go, float[4, 4] v) => (bool on, float[4, 4] next) {
        on = Identity(go)
        c = Loop(inner, "", v) <body = inside (int64 j, bool go2, float[4, 4] u) => (bool on2, float[4, 4] next2) {
            on2 = Identity(go2)
            d = MatMul(u, w)
            next2 = Softmax(d)
        }>
        next = If(which) <then_branch = long () => (float[4, 4] e9) { CHAIN },
                          else_branch = short () => (float[4, 4] f) { f = Softmax(c) }>
    }>
    y = MatMul(b, w)
}""".replace("CHAIN", "e0 = MatMul(c, w) " + " ".join(f"e{at + 1} = MatMul(e{at}, w)" for at in range(9)))


class StagingBuffer:
    """Counts kernels. It empties when no native command buffer is alive, and each is released as late as can be.

    One that is not deferred is alive from its creation, which comes between the signal and the release of the last.
    """

    def __init__(self):
        self.used = self.most_used = self.recorded = self.kernels = 0

    def __call__(self, event, views):
        if event == "deferred":
            self.used = 0
        elif event == "dispatch":
            self.recorded, self.kernels = self.recorded + 1, self.kernels + 1
        elif event == "execute":
            self.used, self.recorded = self.used + self.recorded, 0
            self.most_used = max(self.most_used, self.used)


@pytest.fixture
def staging(monkeypatch):
    def traced(text):
        for line in text.splitlines():
            yield line
            for sign, event in signs.items():
                if sign in line:
                    yield f'"hal.buffer_view.trace"() {{key = "{event}"}} : () -> ()'

    signs = {'mode("None")': "deferred", "command_buffer.dispatch": "dispatch", "queue.execute": "execute"}
    buffer, printer = StagingBuffer(), module.print_host_program
    style = replace(module._METAL_STYLE, most_queued=MOST_QUEUED)
    monkeypatch.setattr(
        module, "print_host_program", lambda steps, _, notes: "\n".join(traced(printer(steps, style, notes)))
    )
    monkeypatch.setattr(
        SignalSink,
        "hal_module",
        lambda _, instance, hal: iree.create_hal_module(instance, hal, debug_sink=iree.HalModuleDebugSink(buffer)),
    )
    return buffer


@pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")
def test_no_loop_or_branch_queues_more_kernels_than_there_is_room_for(rng, staging):
    model = parse(NESTED, w=normal(rng, 4, 4) / 2)
    session, reference = our_session(model, driver="vulkan", cache=0), cpu_session(model)

    for outer, inner, which in [(0, 0, True), (1, 41, True), (20, 3, True), (20, 3, False), (20, 0, False)]:
        feeds = {"x": normal(rng, 4, 4), "outer": np.array(outer), "inner": np.array(inner), "which": np.array(which)}
        assert_same(session.run(None, feeds), reference.run(None, feeds))

    assert staging.kernels > 500
    assert staging.most_used == MOST_QUEUED
