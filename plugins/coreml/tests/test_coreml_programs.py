"""These tests cover what crosses a partition's edge: types, sizes, state, methods and control flow."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def rows(*shape, count=4):
    return [(torch.randn(shape),) for _ in range(count)]


def test_types_and_ranks_that_core_ml_lacks_are_converted_at_the_edge(export, module_of):
    def forward(self, pixels, index, flag, scale):
        y = self.layer(pixels.float()) * scale
        same = y.clone()
        return y, same, y.sum(), y.argmax(-1), (y > 0) & flag, self.table(index)

    model = module_of(forward, layer=nn.Linear(4, 4), table=nn.Embedding(40000, 2))
    sample = (
        torch.randint(256, (2, 4), dtype=torch.uint8),
        torch.tensor([39999, 7]),
        torch.rand(2, 4) > 0.3,
        torch.tensor(2.0),
    )
    saved = export(model, [sample], "fp32")
    assert (saved.delegation["partitions"], saved.reasons) == (1, {})
    torch.testing.assert_close(tuple(saved.load()(*sample)), model(*sample))


def test_what_core_ml_cannot_have_stays_on_the_cpu_with_its_reason(export, module_of):
    def forward(self, x, small):
        six = (x.view(1, 2, 1, 2, 2, 2) + x.view(2, 1, 2, 1, 2, 2)).reshape(4, 16).relu()
        return self.layer(x).double().exp(), small.flip(0), six, x.half().float().relu(), x.diagonal(1), x.acos().relu()

    model = module_of(forward, layer=nn.Linear(4, 4))
    saved = export(model, [(torch.rand(4, 4), torch.arange(4, dtype=torch.int8))], "fp32")
    assert saved.manifest["verification"]["status"] == "passed"
    assert saved.reasons["aten.exp.default"] == "Core ML has no float64"
    assert saved.reasons["aten.add.Tensor"] == "a tensor has more than five axes"
    assert "cannot pass int8" in saved.reasons["aten.flip.default"]
    assert "coremltools" in saved.reasons["aten.diagonal_copy.default"]


def test_a_conversion_that_is_wrong_is_left_on_the_cpu(export, monkeypatch):
    """Without the plugin's own translation, coremltools computes GELU's other form."""
    from etx_plugin_coreml.lowering import rewrites

    monkeypatch.delitem(rewrites._REWRITES, "gelu")
    saved = export(nn.Sequential(nn.Linear(8, 64), nn.GELU("tanh")), rows(2, 8), "fp32")
    assert saved.reasons == {"aten.gelu.default": "coremltools' conversion of it does not give PyTorch's result"}


def encoder(module_of):
    def forward(self, x, mask):
        batch, length, _ = x.shape
        heads = self.project(self.norm(x + self.places(torch.arange(length)))).view(batch, length, 3, 2, -1)
        y = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), mask[:, None, None].bool())
        return y.transpose(1, 2).reshape(batch, length, -1)

    return module_of(forward, norm=nn.LayerNorm(8), project=nn.Linear(8, 24), places=nn.Embedding(64, 8))


def sentences(batch, length):
    return [
        (torch.randn(batch, length, 8), (torch.arange(length) < length - n).expand(batch, -1).long()) for n in (0, 1)
    ]


def test_dynamic_sizes_are_ranges(export, module_of, sqnr):
    model, sizes = encoder(module_of), {0: Dim("batch", max=3), 1: Dim("length", max=20)}
    saved = export(model, sentences(2, 6), dynamic_shapes=(sizes, sizes))
    assert (saved.delegation["partitions"], saved.reasons) == (1, {})
    declared = next(
        x.type.multiArrayType for x in saved.specification().description.input if len(x.type.multiArrayType.shape) == 3
    )
    assert [(x.lowerBound, x.upperBound) for x in declared.shapeRange.sizeRanges] == [(1, 3), (1, 20), (8, 8)]
    assert list(declared.shape) == [2, 6, 8]
    assert saved.backend["neural_engine"]["barred"][0]["reason"] == "a size is declared as a range"
    for sample in (sentences(1, 1)[0], sentences(3, 20)[1]):
        assert sqnr(model(*sample), saved.load()(*sample)) > 50


def test_dynamic_sizes_are_enumerated(export, module_of):
    model, sizes = encoder(module_of), {1: 16 * Dim("blocks", min=1, max=4)}
    arguments = {"dynamic_shapes": (sizes, sizes), "options": {"shapes": "enumerated", "target": 18}}
    saved = export(model, sentences(1, 32), **arguments)
    assert saved.manifest["verification"]["status"] == "passed"
    for item in saved.specification().description.input:
        assert sorted(x.shape[1] for x in item.type.multiArrayType.enumeratedShapes.shapes) == [16, 32, 48, 64]
    with pytest.raises(etx.UsageError, match="iOS 17 can enumerate the shapes of only one"):
        export(model, sentences(1, 32), **arguments | {"options": {"shapes": "enumerated"}})


def test_too_many_shapes_are_refused(export):
    with pytest.raises(etx.UsageError, match="allow 200 shapes"):
        export(nn.Linear(4, 4), rows(3, 4), dynamic_shapes=({0: Dim("n", max=200)},), options={"shapes": "enumerated"})


def test_a_size_is_computed_on_both_sides_of_the_cpu(export, module_of):
    def forward(self, x):
        count = x.shape[0] * 2
        return self.last(self.middle(self.first(x).reshape(count, 2)).reshape(count, 1, 2)).expand(count, x.shape[0], 2)

    model = module_of(forward, first=nn.Linear(4, 4), middle=nn.Linear(2, 2), last=nn.Linear(2, 2))
    saved = export(model, rows(3, 4), "int8", dynamic_shapes=({0: Dim("n", max=9)},), keep_on_cpu=["middle"])
    assert saved.manifest["verification"]["status"] == "passed"
    assert saved.delegation["partitions"] == 2
    assert {module for item in saved.delegation["fallback"] for module in item["modules"]} == {"middle"}


def cache(module_of, start=0.0):
    def forward(self, x, positions):
        self.keys[:, positions] = self.key(self.norm(x))
        return self.norm(x) @ self.keys.mT

    return module_of(forward, norm=nn.LayerNorm(8), key=nn.Linear(8, 8), keys=torch.full((1, 6, 8), start))


@pytest.mark.parametrize(("target", "start", "state"), [(18, 0.0, ["keys"]), (17, 0.0, []), (18, 1.0, [])])
def test_a_buffer_is_core_mls_state_only_where_that_is_right(export, module_of, sqnr, target, start, state):
    model = cache(module_of, start)
    calls = [(torch.randn(1, 2, 8), torch.tensor([n, n + 1])) for n in (0, 2, 4)]
    saved = export(model, calls, options={"target": target})
    assert (saved.backend["state"], saved.delegation["partitions"]) == (state, 1)
    assert len(saved.specification().description.state) == len(state)
    program = saved.load()
    for call in calls:
        assert sqnr(model(*call), program(*call)) > 50


def test_a_running_total_is_not_rounded_to_float16(export, module_of):
    def forward(self, x):
        self.total += x
        return self.total * 2

    saved = export(module_of(forward, total=torch.zeros(4)), rows(4), options={"target": 18})
    program = saved.load()
    program(torch.full((4,), 4096.0))
    assert program(torch.ones(4)).tolist() == [8194] * 4


def test_methods_share_state(module_of):
    def write(self, x):
        self.memory.last.copy_(self.layer(x))
        return x.relu()

    memory = module_of(None, last=torch.zeros(2, 4))
    methods = {
        "write": module_of(write, memory=memory, layer=nn.Linear(4, 4)),
        "read": module_of(lambda self, x: x @ self.memory.last.T, memory=memory),
    }
    samples = dict.fromkeys(methods, rows(2, 4))
    examples = {name: given[0] for name, given in samples.items()}
    manifest = etx.export(methods, examples, "coreml/fp16", options={"target": 18}, calibration=samples).manifest
    assert manifest["verification"]["status"] == "passed"
    assert (manifest["delegation"]["partitions"], manifest["backend"]["state"]) == (2, [])


def test_branches_and_loops_have_partitions_of_their_own(export, module_of):
    def forward(self, x):
        y = self.cell(x)[0]
        return torch.cond(x.sum() > 0, self.up, self.down, (y,))

    model = module_of(forward, cell=nn.GRU(4, 4), up=nn.Linear(4, 3), down=nn.Linear(4, 3))
    samples = [(torch.randn(5, 2, 4) + sign,) for sign in (1, -1) * 4]
    saved = export(model, samples, dynamic_shapes=({0: Dim("steps", max=9)},))
    assert saved.manifest["verification"]["status"] == "passed"
    assert not {"aten.addmm.default", "aten.linear.default"} & set(saved.reasons)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_16_bits_keeps_its_types(export, dtype):
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(dtype), [(x.to(dtype),) for (x,) in rows(2, 8)]
    saved = export(model.eval(), samples)
    assert saved.load()(*samples[0]).dtype == dtype
    assert ("linear", "FLOAT16") in saved.operations()


def test_a_model_in_another_memory_layout(export):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.SiLU(), nn.Conv2d(4, 4, 1), nn.Upsample(scale_factor=2))
    saved = export(model.eval().to(memory_format=torch.channels_last), rows(1, 3, 8, 8))
    assert saved.manifest["verification"]["status"] == "passed"
    assert "aten.convolution.default" not in saved.reasons


def test_the_kernels_for_language_models_run_between_partitions(export, module_of):
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    def forward(self, x, position):
        start, heads = position.item(), self.first(x).view(1, 1, 2, 4)
        torch.ops.llama.update_cache(heads, self.keys, start)
        return self.last(torch.ops.llama.custom_sdpa(heads, self.keys, self.keys, start, None, 0.0, True).flatten(1))

    model = module_of(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8), keys=torch.zeros(1, 64, 2, 4))
    saved = export(model, [(torch.randn(1, 8), torch.tensor([n])) for n in range(3)], "fp32")
    assert (saved.manifest["verification"]["status"], saved.delegation["partitions"]) == ("passed", 2)


def test_int64_that_is_passed_through_keeps_its_bits(export, module_of):
    model = module_of(lambda self, x, ids: ids.flip(0)[self.layer(x).argmax(-1)], layer=nn.Linear(4, 3))
    saved = export(model, [(torch.randn(2, 4), torch.arange(3))], "fp32", verify=False)
    x, ids = torch.randn(2, 4), torch.arange(3) + 2**40
    assert torch.equal(saved.load()(x, ids), model(x, ids))
    assert saved.delegation["partitions"] == 1
