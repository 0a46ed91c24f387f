"""Python's own branches and loops on a tensor's value. Each program is run on inputs that take every path."""

import pytest
import torch
from torch import nn

import etx

X = torch.tensor([[0.5, -1.0, 2.0, 3.0], [1.0, 0.25, -0.5, 0.125]])
OTHERS = [X, -X, X * 10, X / 10, X.abs() + 2, -X.abs() - 2, X.flip(1), torch.zeros_like(X)]


def either(self, x):
    h = self.first(x)
    if x.sum() > 0:
        return self.second(h).relu()
    return -h


def three_ways(self, x):
    level = x.abs().max().item()
    if level > 4:
        x = x / 4
    elif level < 1:
        x = self.first(x)
    return self.second(x)


def same_flag_twice(self, x):
    flag = (x.sum() > 0).item()
    h = self.first(x) if flag else x
    return {"y": h * 2 if flag else h - 1, "x": x}


def in_place(self, x):
    h = self.first(x)
    part = h[:, :2]
    if x.sum() > 0:
        part += 5
    else:
        h.mul_(2)
    return h + part.sum()


def early_exit(self, x):
    for layer in (self.first, self.second, self.first):
        x = layer(x) + x
        if x.abs().max() > 4:
            break
    return x


def nothing_found(self, x):
    found = x[x > 1]
    if len(found) == 0:
        return x.new_zeros(())
    return found.max()


def different_sizes(self, x):
    rows = x[x[:, 0] > 0.75]
    if rows.shape[0] == 0:
        return x.new_zeros(0, 4), x.new_zeros(0)
    return rows * 2, rows.sum(1)


def each_row(self, x):
    boxes = x.reshape(4, 2)
    areas = [box[0] * box[1] + 1 for box in boxes[boxes[:, 0] > 0]]
    return torch.stack(areas) if areas else x.new_zeros(0)


def each_index(self, x):
    boxes = x.reshape(4, 2)[x.reshape(4, 2)[:, 1] < 1]
    total = x.new_zeros(2)
    for number in range(len(boxes)):
        total = total / 2 + boxes[number]
    return total


def chosen_layer(self, x):
    return [self.first, self.second][(x.sum() > 0).long().item() == 1](x)


def compared(self, x):
    return self.first(x) if torch.equal(x, x.abs()) else x


CASES = [either, three_ways, same_flag_twice, in_place, early_exit, nothing_found, different_sizes, each_row]
CASES += [each_index, compared]


def layers():
    return {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)}


def assert_same(program, model, inputs=OTHERS):
    for x in inputs:
        torch.testing.assert_close(program(x), model(x))


@pytest.mark.parametrize("forward", CASES)
def test_every_path_gives_the_models_result(portable, module_of, forward):
    model = module_of(forward, **layers())
    result, program = portable(model, (X,), evaluation=[(x,) for x in OTHERS])
    assert result.manifest["verification"]["status"] == "passed"
    assert_same(program, model)


def test_the_side_that_the_example_does_not_take_is_verified_and_shares_what_comes_before(portable, module_of):
    result, _ = portable(module_of(either, **layers()), (X,))
    (branch,) = result.manifest["verification"]["coverage"]["branches"]
    assert (branch["true"], branch["probed"]) == (1, ["false"])
    assert "test_python_control_flow.py, line 15" in branch["place"]
    counts = {entry["op"]: entry["count"] for entry in result.manifest["delegation"]["fallback"]}
    assert counts["aten.addmm.default"] == 2


def test_the_paths_of_each_layer_are_joined_where_it_returns(portable, module_of):
    model = nn.Sequential(*(module_of(either, **layers()) for _ in range(6))).eval()
    result, program = portable(model, (X,), verify=False)
    counts = {entry["op"]: entry["count"] for entry in result.manifest["delegation"]["fallback"]}
    assert counts["aten.addmm.default"] == 12
    assert_same(program, model)


def test_a_layer_that_returns_different_things_is_joined_in_its_caller(portable, module_of):
    def outer(self, x):
        extra = self.inner(x)
        return x if extra is None else x + extra

    model = module_of(outer, inner=module_of(lambda _, x: x.exp() if x.sum() > 0 else None))
    assert_same(portable(model, (X,))[1], model)


def test_a_write_to_a_buffer_happens_only_on_its_side(portable, module_of):
    def forward(self, x):
        if x.sum() > 0:
            self.total.add_(x)
        return self.total * 2

    model = module_of(forward, total=torch.zeros(2, 4))
    assert_same(portable(model, (X,))[1], model)


def test_a_branch_on_a_constant_buffer_needs_no_cond(portable, module_of):
    model = module_of(lambda self, x: x * 2 if self.ready else x.exp(), ready=torch.tensor(True))
    result, program = portable(model, (X,))
    assert result.manifest["verification"]["status"] == "passed"
    assert "aten::exp.out" not in result.manifest["operators"]
    assert_same(program, model)


def test_the_program_fails_where_the_model_raises(portable, module_of):
    def forward(self, x):
        assert x.abs().max() < 20, "too loud"
        if x.min() < -20:
            raise ValueError
        return self.first(x)

    model = module_of(forward, **layers())
    _, program = portable(model, (X,))
    assert_same(program, model, [X, -X])
    with pytest.raises(etx.RunError):
        program(X * 10)


def test_a_count_that_is_used_as_a_size_gets_its_bound(portable, module_of):
    model = module_of(lambda _, x: torch.arange((x > 0).sum(1).max()) * 2)
    assert_same(portable(model, (X,))[1], model)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: x.sum() if x.sum() > 0 else x, "different kinds of result"),
        (lambda self, x: sum(row for row in x.repeat(20, 1)[x.repeat(20, 1)[:, 0] > 0]) + x, "more than 32 paths"),
    ],
)
def test_what_cannot_be_joined_is_refused_with_its_line(module_of, forward, cause):
    with pytest.raises(etx.ExportError, match=rf"{cause}.*test_python_control_flow.py, line"):
        etx.export(module_of(forward), (X,), etx.ExportRecipe())
