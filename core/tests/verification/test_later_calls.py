"""Models with state."""

import collections
import itertools
import time

import numpy as np
import pytest
import torch
from torch import nn

import etx
from etx.graph import op_name
from etx_builtins.workarounds import cpu_kernels


def shifting(self, x):
    y = x + self.c
    self.c.copy_(self.b)
    self.b.copy_(self.a)
    self.a.copy_(x)
    return y


def swapping(self, x):
    old = self.c.clone()
    self.c.copy_(self.b)
    self.b.copy_(old)
    return x + self.c


def returning_the_old_value(self, x):
    old = self.c.clone()
    self.c.copy_(x)
    return old.view(1, 1)


@pytest.fixture
def stateful(module_of):
    return lambda forward, b=0.0: module_of(forward, c=torch.zeros(1), b=torch.full((1,), b), a=torch.zeros(1))


@pytest.mark.parametrize("passes", [[], ["common/simplify"]])
@pytest.mark.parametrize(
    ("forward", "b", "expected"),
    [
        (shifting, 0.0, [1, 2, 3, 5, 7, 9]),
        (swapping, 10.0, [11, 2, 13, 4, 15, 6]),
        (returning_the_old_value, 0.0, range(6)),
    ],
)
def test_buffers_are_read_before_they_are_written(portable, stateful, forward, b, expected, passes):
    result, program = portable(stateful(forward, b), (torch.ones(1),), passes=passes)
    assert result.manifest["verification"]["coverage"]["calls"] == 8
    for _ in range(2):
        assert [program(torch.tensor([float(n)])).item() for n in range(1, 7)] == list(expected)
        program.reset()


def without_copies(_method, program):
    """As a backend's pass may leave the graph: each buffer's new value is another buffer itself."""
    for node in program.graph.nodes:
        if op_name(node).startswith(("aten.copy.", "aten.expand_copy.", "dim_order_ops.")):
            node.replace_all_uses_with(node.args[op_name(node).startswith("aten.copy.")])
    program.graph.eliminate_dead_code()
    return program


def test_executorch_writes_buffers_back_in_turn(stateful, monkeypatch):
    recipe = etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(edge_transform_passes=[without_copies]))
    arguments = (stateful(swapping, 10.0), (torch.ones(1),), recipe)
    assert etx.export(*arguments).manifest["verification"]["status"] == "passed"
    monkeypatch.setattr(cpu_kernels, "copy_old_state", lambda program: None)
    with pytest.raises(etx.VerificationError, match="later call") as raised:  # If not, ExecuTorch has mended it.
        etx.export(*arguments)
    calls = np.load(raised.value.inputs_path)["x"]
    assert len(calls) == len(np.unique(calls)) > 1


SUMS = """
everything = []

def load(program, method):
    own = []

    def run(inputs):
        own.append(inputs[0])
        everything.append(inputs[0])
        return [sum({})]
    return run

@hook
def create_runner():
    return etx.Runner("simulator", load)
"""


@pytest.mark.parametrize(("summed", "call"), [("everything", 1), ("own[-6:]", 7)], ids=["kept by a reset", "late"])
def test_the_sequence_after_a_reset(acme, module_of, summed, call):
    acme(SUMS.format(summed))
    model = module_of(lambda self, x: self.total.add_(x).clone(), total=torch.zeros(4))
    with pytest.raises(etx.VerificationError, match=f"call {call} of a sequence, after a reset"):
        etx.export(model, (torch.randn(4),), "acme/fp32")


def test_a_sequence_ends_where_the_models_cache_is_full(portable, module_of):
    def forward(self, x):
        self.cache.index_copy_(0, self.position, x)
        self.position.add_(1)
        return self.cache.sum(0)

    model = module_of(forward, cache=torch.zeros(5, 2), position=torch.zeros(1, dtype=torch.long))
    assert portable(model, (torch.randn(1, 2),))[0].manifest["verification"]["coverage"]["calls"] == 5


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.ema, self.count, self.history, self.total = step, None, 0, [], torch.zeros(4)
        self.box = type("Box", (), {})()
        self.register_buffer("slot", None)
        self.window, self.ticks, self.seen = collections.deque(maxlen=30), itertools.count(), collections.Counter()

    def forward(self, x):
        return self.step(self, x)


def average(self, x):
    self.ema = x if self.ema is None else 0.9 * self.ema + 0.1 * x
    return self.ema * 2


def warming_up(self, x):
    self.count += 1
    return x * 2 if self.count > 500 else x + 1


def remembering(self, x):
    self.history.append(x)
    return self.history[0] + x


def boxed(self, x):
    last, self.box.last = getattr(self.box, "last", x), x
    return last + x


def summing(self, x):
    self.total += x
    return self.total * 2


def filling_a_slot(self, x):
    self.slot = x if self.slot is None else self.slot + x
    return self.slot * 2


def thirty_calls_ago(self, x):
    self.window.append(x)
    return x - (self.window[0] if len(self.window) == 30 else 0)


def at_one_call(self, x):
    self.count += 1
    return x * (2 if self.count == 77 else 1)


def tallying(self, x):
    self.seen["calls"] += 1
    return x * (2 if self.seen["calls"] > 50 else 1)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (thirty_calls_ago, "window"),
        (at_one_call, "count"),
        (tallying, "seen"),
        (lambda self, x: x * (2 if next(self.ticks) > 50 else 1), "ticks"),
        (average, "ema"),
        (warming_up, "count"),
        (remembering, "history"),
        (boxed, "box"),
        (summing, "total"),
        (filling_a_slot, "slot"),
    ],
)
def test_state_in_a_python_attribute_is_refused_by_name(portable, step, name):
    with pytest.raises(etx.VerificationError, match=rf"Python attribute self\.0\.{name}: ") as raised:
        portable(nn.Sequential(Stateful(step)).eval(), (torch.ones(4),), verify=False)
    assert raised.value.code == "python-state"


def test_state_outside_the_model_is_refused_by_name(portable, module_of):
    seen, table = [], {}

    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x * (2 if Counting.calls > 200 else 1)

    def in_a_closure(_, x):
        seen.append(x.shape)
        return x * table.setdefault("filled once", 2) * (2 if len(seen) > 200 else 1)

    for model, name in ((Counting().eval(), r"Counting\.calls"), (module_of(in_a_closure), "seen")):
        with pytest.raises(etx.VerificationError, match=f"Python attribute {name}: "):
            portable(model, (torch.ones(4),))


def test_what_is_cached_once_or_overwritten_unread_is_fine(portable):
    def keeping(self, x):
        self.ema = torch.arange(4.0) if self.ema is None else self.ema
        self.history = [x.relu()]
        self.box.time = time.perf_counter()
        return self.history[0] + self.ema

    result, _ = portable(Stateful(keeping).eval(), (torch.randn(4),))
    assert result.manifest["verification"]["status"] == "passed"


@pytest.mark.parametrize(
    "write",
    [lambda x, h: h.add_(x), lambda x, h: h[:2].copy_(x[:2]), lambda x, h: h.copy_(h.tanh())],
    ids=["a sum", "a cache", "a recurrence"],
)
def test_state_in_an_input_must_be_returned(portable, module_of, write):
    def forward(self, x, h):
        write(x, h)
        return (x * h, h) if self.returns else (x * h,)

    x, h = torch.randn(2, 4)
    with pytest.raises(etx.ExportError, match="state in its input h") as raised:
        portable(module_of(forward, returns=False), (x, h))
    assert raised.value.code == "writes-to-input"
    with pytest.warns(etx.EtxWarning, match="writes to its input h"):
        _, program = portable(model := module_of(forward, returns=True), (x, h))
    torch.testing.assert_close(program(x, h), model(x, h.clone()))
