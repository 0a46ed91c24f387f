"""These tests fail when a private name or a format in ``_compat`` moves or changes its meaning."""

import json
import logging
from datetime import date

import numpy as np
import pytest
import torch
from executorch.backends.apple.coreml import executorchcoreml
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

import etx
from etx._compat import executorch_compat
from etx_plugin_coreml import _compat
from etx_plugin_coreml._compat import ct, mb, types


def test_a_node_is_translated_and_its_operators_know_their_origin():
    graph = to_edge(torch.export.export(nn.Sigmoid(), (torch.zeros(2),))).exported_program().graph
    x, node, _ = graph.nodes
    assert _compat.has_translation(node)
    with _compat.building(), _compat.Function({"x": mb.placeholder([2])}) as function:
        with _compat.made_for("outer"):
            result = _compat.translate(node, {x: function.inputs["x"]})
        function.set_outputs([result])
    assert (result.op.op_type, _compat.origin(result.op)) == ("sigmoid", "outer")


def test_a_program_that_core_ml_would_refuse_is_not_finished():
    with _compat.building():
        program = mb.program([mb.TensorSpec((1,))])(lambda x: mb.relu(x=mb.reshape(x=x, shape=[1] * 6)))
        with pytest.raises(ValueError, match="rank"):
            _compat.finish_translation(program)


def test_building_is_silent_and_repeats_its_names_and_the_date_is_removed(capfd):
    names = []
    for _ in range(2):
        with _compat.building():
            logging.getLogger("coremltools").error("Not shown")
            program = mb.program([mb.TensorSpec((2,))])(lambda x: mb.relu(x=x))
            names.append(program.functions["main"].outputs[0].name)
    with _compat.building():
        model = ct.convert(program, skip_model_load=True, pass_pipeline=ct.PassPipeline.EMPTY)
    assert names[0] == names[1]
    assert capfd.readouterr() == ("", "")
    specification, today = model.get_spec(), str(date.today()).encode()
    assert today in specification.SerializeToString()
    _compat.without_date(specification)
    assert today not in specification.SerializeToString()
    read = _compat.read_program(specification, model.weights_dir)
    assert [item.op_type for item in read.functions["main"].operations] == ["relu"]


def test_value_inference_takes_values_and_leaves_the_operator_alone():
    with _compat.building():
        program = mb.program([mb.TensorSpec((2, 2))])(lambda x: mb.reduce_sum(x=x, axes=[0]))
    operation = program.functions["main"].outputs[0].op
    given = {"x": np.ones((2, 2), np.float32), "axes": np.array([0]), "keep_dims": np.array(False)}
    assert _compat.value_inference(operation)(**given).tolist() == [2, 2]
    assert operation.x.val is None


def test_int4_is_told_apart_from_int8():
    assert types.numpy_type_to_builtin_type(np.zeros(2, np.int8).astype(_compat.INT4).dtype) == types.int4


def test_dynamic_sizes():
    program = torch.export.export(nn.ReLU(), (torch.zeros(8),), dynamic_shapes=({0: 2 * Dim("n", min=3, max=9)},))
    (size,) = next(iter(program.graph.nodes)).meta["val"].shape
    ranges = _compat.declared_ranges(size)
    assert (_compat.example_size(size), list(ranges.values())) == (8, [(3, 9)])
    assert _compat.bounds(_compat.expression(size), dict.fromkeys(ranges, (3, 9))) == (6, 18)


def test_the_conversion_is_replaced_only_while_lowering():
    usual = _compat.CoreMLBackend.preprocess
    with _compat.converting_with(bytes):
        assert _compat.CoreMLBackend.preprocess([1, 2], []).processed_bytes == b"\1\2"
    assert _compat.CoreMLBackend.preprocess == usual


def unpacked(buffer, folder):
    """Return what the runtime finds in a program's only partition, with ExecuTorch's own reader of archives."""
    program = executorch_compat.read_program(buffer).program
    (plan,), (payload,) = program.execution_plan, program.backend_delegate_data
    folder.mkdir()
    assert executorchcoreml.unflatten_directory_contents(bytes(payload.data), str(folder))
    (root,) = folder.iterdir()
    description = ct.models.MLModel(str(root / "model.mlpackage"), skip_model_load=True).get_spec().description
    metadata, manifest = (json.loads(next(root.rglob(name)).read_text()) for name in ("metadata.json", "Manifest.json"))
    shapes = {item.name: list(item.type.multiArrayType.shape) for item in (*description.input, *description.output)}
    entries = manifest.pop("itemInfoEntries")
    return {
        # The two files for debugging serve only ExecuTorch's profiler.
        "files": {str(path.relative_to(folder)) for path in folder.rglob("*") if "debug" not in path.name},
        "metadata": set(metadata),
        "identifier": (metadata["identifier"].partition("_")[0], len(metadata["identifier"])),
        "order": [[shapes[name] for name in metadata[key]] for key in ("inputNames", "outputNames")],
        "state": [item.type for item in description.state],
        "root": entries[manifest.pop("rootModelIdentifier")],
        "entries": (sorted(map(str, map(sorted, (entry.items() for entry in entries.values())))), manifest),
        "delegate": plan.delegates[0].id,
        "units": [bytes(spec.value) for spec in plan.delegates[0].compile_specs if spec.key == "compute_units"],
        "arguments": [plan.values[index].val.sizes for index in plan.chains[0].instructions[0].instr_args.args],
    }


def test_the_payload_has_the_form_of_executorchs_own(module_of, tmp_path, sqnr):
    def forward(self, image, scale):
        old = self.last.relu()
        self.last.copy_(features := self.conv(self.norm(image)))
        return torch.maximum(features, old).mean((2, 3)), features.flatten(1) * scale

    model = module_of(forward, conv=nn.Conv2d(2, 3, 3), norm=nn.BatchNorm2d(2), last=torch.zeros(1, 3, 2, 2))
    samples = [(torch.randn(1, 2, 4, 4), torch.randn(12)) for _ in range(2)]
    options = {"target": 18, "compute_units": "cpu_and_ne"}
    ours = etx.export(model, samples[0], "coreml/fp16", options=options, calibration=samples, verify=False).buffer
    specs = _compat.CoreMLBackend.generate_compile_specs(ct.ComputeUnit.CPU_AND_NE, ct.target.iOS18)
    assert _compat.compile_specs("cpu_and_ne")[0] == specs[0]
    partitioner = CoreMLPartitioner(compile_specs=specs)
    with torch.no_grad():
        lowered = to_edge_transform_and_lower(torch.export.export(model, samples[0]), partitioner=[partitioner])
        theirs = bytes(lowered.to_executorch().buffer)
    found = unpacked(ours, tmp_path / "ours")
    assert found == unpacked(theirs, tmp_path / "theirs")
    assert len(found["state"]) == 1
    model.last.zero_()
    run = etx.get_runner("coreml/mil").load(theirs, "forward")
    for sample in samples:
        assert min(map(sqnr, model(*sample), run(list(sample)))) > 45
