"""Recurrent layers, branches and loops, on portable kernels."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import etx
from etx.program import summary
from etx.testing import Tester

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def assert_same(program, model, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(program(*inputs), model(*inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=4, batch_first=True), (2, 2, 3)),
        (lambda: nn.GRU(3, 5, bias=False, bidirectional=True), (6, 3)),
        (lambda: nn.RNN(3, 5, nonlinearity="relu"), (6, 2, 3)),
        (lambda: nn.LSTMCell(3, 5), (2, 3)),
        (lambda: nn.GRUCell(3, 5), (2, 3)),
        (lambda: nn.RNNCell(3, 5), (2, 3)),
    ],
)
def test_recurrent_layers_carry_their_state(portable, make, shape):
    model = make().eval()

    def state_after(x):
        with torch.no_grad():
            return model(x) if isinstance(model, nn.RNNCellBase) else model(x)[1]

    _, program = portable(model, (torch.randn(shape), state_after(torch.randn(shape))))
    assert_same(program, model, torch.randn(shape), state_after(torch.randn(shape)))


def test_a_recipe_may_have_its_loops_unrolled():
    model, recipe = nn.GRU(3, 4).eval(), etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(static_shapes=True))
    loops, unrolled = (etx.export(model, (torch.randn(5, 1, 3),), item) for item in (etx.ExportRecipe(), recipe))
    assert "executorch_prim::et_copy_index.tensor" in loops.manifest["operators"]
    assert "executorch_prim::et_copy_index.tensor" not in unrolled.manifest["operators"]


def test_one_branch_does_not_overwrite_the_result_of_another(portable, module_of):
    def forward(_, x):
        first = torch.cond(x[0] > 0, torch.sin, torch.cos, (x,))
        return first + torch.cond(x[1] > 0, lambda x: x.exp() * 2, lambda x: x.tanh() * 3, (x,))

    model = module_of(forward)
    result, program = portable(
        model, (torch.ones(4),), evaluation=[(torch.tensor([x, 1, 2, 3.0]),) for x in (1, 1, -1)]
    )
    for signs in torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]]):
        assert_same(program, model, torch.rand(4) * signs.repeat(2))
    first, second = result.manifest["verification"]["coverage"]["branches"]
    assert [(branch["true"], branch["false"]) for branch in (first, second)] == [(2, 1), (3, 0)]
    assert (first["probed"], second["probed"], result.manifest["warnings"]) == ([], ["false"], [])
    assert second["place"].startswith("test_control_flow.py, line ")
    assert "4 of 4 branches taken" in str(summary.rows(result.manifest))


def test_state_that_is_swapped_or_complex_and_a_map(portable, module_of):
    def forward(net, x):
        def step(state, item):
            first, second, phase = state
            return (second.clone(), first + item, phase * torch.polar(item.cos(), item)), first.clone()

        start = torch.zeros(3), torch.ones(3), torch.ones(3, dtype=torch.complex64)
        (first, _, phase), steps = scan(step, start, x)
        return first, phase.abs(), map_rows(lambda row: net.linear(row), steps)

    model = module_of(forward, linear=nn.Linear(3, 2))
    _, program = portable(model, (torch.rand(6, 3),), passes=["common/complex"])
    assert_same(program, model, torch.rand(6, 3))


def test_a_wrong_pass_in_a_body_is_named(acme, module_of):
    acme("""
        @hook
        def transform_graph(name, program, context):
            import torch
            from etx.graph import Rule, make_pass
            aten = torch.ops.aten
            wrong = Rule(aten.tanh.default, lambda match: match.add(aten.sin.default, match["self"]))
            return make_pass(wrong)(program, context)
    """)
    with pytest.raises(etx.VerificationError) as raised:
        etx.export(nn.RNN(3, 4).eval(), (torch.randn(6, 1, 3),), "acme/fp32")
    assert raised.value.pass_name == "acme/tidy"


def test_a_pass_is_given_what_the_body_is_given(acme, module_of):
    acme("""
        @hook
        def transform_graph(name, program, context):
            context.note(str([float(sample[0].max()) for sample in context.samples()]))
            return program
    """)
    model = module_of(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 10,)))
    samples = [(torch.tensor([value]),) for value in (1.0, -2.0, 3.0)]
    notes = etx.export(model, samples[0], "acme/fp32", calibration=samples).manifest["notes"]
    assert {"[1.0, -2.0, 3.0]", "[10.0, 30.0]", "[-20.0]"} <= set(notes)


def test_the_cache_sees_the_weights_in_a_body(cli, acme, tmp_path):
    acme()
    source = "import torch\ndef make():\n    torch.manual_seed(0)\n    net = torch.nn.RNN(2, 2).eval()\n"
    source += "    net.weight_hh_l0.data *= float(open('scale').read())\n    return net, (torch.ones(6, 1, 2),)\n"
    (tmp_path / "recurrent.py").write_text(source)
    programs = []
    for scale in ("1", "2"):
        (tmp_path / "scale").write_text(scale)
        assert cli("export", "recurrent.py:make", "-r", "acme/fp32", "-o", "a.pte").code == 0
        programs.append((tmp_path / "a.pte").read_bytes())
    assert programs[0] != programs[1]


def test_the_testers_stages_take_a_loop():
    tester = Tester(nn.RNN(3, 4).eval(), (torch.randn(6, 1, 3),), recipe=etx.ExportRecipe())
    tester.export().to_edge().to_executorch().serialize().run_method_and_compare_outputs()


def test_a_bound_past_the_limit_is_refused(module_of, monkeypatch):
    monkeypatch.setattr(etx.limits, "LOOP_STEPS", etx.limits.Limit(50, "steps", ""))
    model = module_of(
        lambda _, x: torch.while_loop(lambda i, x: i < 51, lambda i, x: (i + 1, x + 1), (torch.tensor(0), x))
    )
    with pytest.raises(etx.UsageError) as raised:
        etx.export(model, (torch.ones(1),), etx.ExportRecipe())
    assert raised.value.code == "over-limit"


def test_a_half_precision_model_adds_in_float32(portable, module_of):
    model = module_of(lambda net, x: (x.sum(1) * net.scale, x[:, 0]), scale=torch.ones(1).half())
    _, program = portable(model, (torch.rand(2, 6000).half(),))
    total, first = program(torch.ones(2, 6000).half())
    assert (total.tolist(), total.dtype, first.dtype) == ([6000, 6000], torch.float16, torch.float16)


def test_a_branch_within_one_that_is_left_to_executorch(portable, module_of):
    def first_row(x):
        return torch.cond(x.max() > 1, torch.sin, torch.cos, (x,))[:1].clone()

    model = module_of(lambda _, x: torch.cond(x.sum() > 0, first_row, lambda x: x * 2, (x,)))
    _, program = portable(model, (torch.ones(4, 3),))
    for x in torch.full((4, 3), 0.5), torch.full((4, 3), 2.0), -torch.ones(4, 3):
        torch.testing.assert_close(program(x), model(x))


def test_a_loop_that_outruns_its_bound_fails(portable, module_of):
    def forward(_, x):
        return torch.while_loop(
            lambda i, y: i < x.shape[0] % 7, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x.sum())
        )[1]

    _, program = portable(module_of(forward), (torch.ones(2),), dynamic_shapes={"x": {0: torch.export.Dim("n", max=9)}})
    assert program(torch.ones(8)) == 16
    with pytest.raises(etx.RunError):
        program(torch.ones(5))
