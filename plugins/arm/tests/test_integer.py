"""The integer arithmetic and the tables, against the TOSA reference model."""

import numpy as np
import pytest
import torch
import tosa_serializer as ts
from hypothesis import given, settings
from hypothesis import strategies as st

import etx
from etx_plugin_arm import reference
from etx_plugin_arm.arithmetic import integer, tables
from etx_plugin_arm.arithmetic.integer import Quantization

F = torch.nn.functional
FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("ceil", "erf", "exp", "floor", "log", "reciprocal", "rsqrt")},
    **{name: getattr(torch, name) for name in ("sigmoid", "sin", "cos", "tanh")},
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "pow": lambda x: x**2.5,
    "gelu": F.gelu,
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
}
CODES16 = np.arange(-32768, 32768).astype(np.int16)


def on_arrays(name):
    return lambda x: FUNCTIONS[name](torch.from_numpy(x)).numpy()


def int16(scale):
    return Quantization(scale, 0, -32767, 32767, "int16")


def int32(scale):
    return Quantization(scale, 0, -(2**31), 2**31 - 1, "int32")


def on_reference(operator, attribute, codes, constants, dtype):
    graph = ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    kind = lambda array_type: getattr(ts.DType, np.dtype(array_type).name.upper())  # noqa: E731
    graph.addInputTensor(ts.TosaSerializerTensor("x", list(codes.shape), kind(codes.dtype), None))
    names = [graph.addConst(list(c.shape), kind(c.dtype), c, name=f"c{i}").name for i, c in enumerate(constants)]
    result = graph.addOutput(list(codes.shape), kind(dtype))
    graph.addOperator(operator, ["x", *names], [result.name], attribute)
    return reference.run(graph.serialize(), [codes])[0].view(dtype)


def reference_table(codes, entries):
    attribute = ts.TosaSerializerAttribute()
    attribute.TableAttribute()
    return on_reference(ts.Op.TABLE, attribute, codes, [entries], np.int8 if entries.dtype == np.int8 else np.int32)


def reference_rescale(codes, scale, input_zero_point, output_zero_point, dtype):
    attribute = ts.TosaSerializerAttribute()
    attribute.RescaleAttribute(
        scale32=True,
        rounding_mode=ts.RoundingMode.SINGLE_ROUND,
        per_channel=False,
        input_unsigned=False,
        output_unsigned=False,
    )
    values = (*integer.multiplier_and_shift(scale), input_zero_point, output_zero_point)
    constants = [np.array([v], t) for v, t in zip(values, ("int32", "int8", codes.dtype, dtype), strict=True)]
    return on_reference(ts.Op.RESCALE, attribute, codes, constants, dtype)


def outputs(table, dtype="int16"):
    """For every code, on the reference model, which refuses an illegal table. Ours must be bit for bit the same."""
    interpolated = reference_table(CODES16, table.entries)
    np.testing.assert_array_equal(integer.table(CODES16, table.entries), interpolated)
    result = reference_rescale(interpolated, table.scale, 0, 0, dtype)
    np.testing.assert_array_equal(integer.rescale(interpolated, table.scale, 0, 0, dtype), result)
    return result.astype(np.float64)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_int8_table_is_pytorchs_own_result_for_every_code(name):
    source, result = Quantization(0.03, -20, -100, 120, "int8"), Quantization(0.0213, 5, -127, 127, "int8")
    entries = tables.build(on_arrays(name), source, result).entries
    codes = np.arange(-128, 128).astype(np.int8)
    real = FUNCTIONS[name]((torch.from_numpy(codes).clamp(-100, 120).float() + 20) * 0.03)
    expected = (real.double().nan_to_num(0) / 0.0213 + 5).round().clamp(-127, 127).numpy()
    np.testing.assert_array_equal(reference_table(codes, entries), expected)
    np.testing.assert_array_equal(integer.table(codes, entries), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_fitted_int16_table_is_legal_and_never_worse_than_a_sampled_one(name):
    low, high = (0.1, 8) if name in ("log", "reciprocal", "rsqrt", "pow") else (-4, 4)
    function, x = on_arrays(name), np.arange(-32768, 32769) * 2.0**-12
    seen = ((x >= low) & (x <= high))[:-1]
    scale = max(np.abs(function(x[:-1][seen])).max() / 32767, 2.0**-12)
    exact = np.nan_to_num(function(x)).clip(-32767 * scale, 32767 * scale) / scale
    sampled = np.floor(integer.table(CODES16, np.rint(exact[::128]).astype(np.int16)) / 128 + 0.5)
    fitted = outputs(tables.build(function, int16(2.0**-12), int16(scale), (low, high)))
    ours, theirs = (np.abs(found - exact[:-1])[seen].max() for found in (fitted, sampled))
    assert ours <= theirs * (0.5 if name in ("log", "rsqrt") else 1)


def test_a_table_of_zeros():
    assert not outputs(tables.build(np.zeros_like, int16(0.001), int16(0.001))).any()


@pytest.mark.parametrize("peak", [2**15, 2**16, -(2**16), 2**20, 2**28, 70_000])
def test_an_int32_output_does_not_wrap(peak):
    found = outputs(tables.build(lambda x: peak * x.clip(0, 1), int16(2.0**-14), int32(1.0)), "int32")
    np.testing.assert_allclose(found, peak * (CODES16 / 2**14).clip(0, 1), atol=abs(peak) / 2**14)


def test_an_int32_output_beyond_what_rescale_defines_is_refused():
    with pytest.raises(etx.ExportError, match="coarser"):
        tables.build(lambda x: x * 2**30, int16(2.0**-15), int32(1.0))


@pytest.mark.parametrize("result", [int16(0.001), int32(0.001)], ids=["int16", "int32"])
def test_a_pole_saturates_and_keeps_every_step_legal(result):
    table = tables.build(on_arrays("reciprocal"), int16(2.0**-12), result, (-8, 8))
    assert np.abs(np.diff(table.entries.astype(int))).max() <= 32767
    found = outputs(table, result.dtype)
    assert found[32768] > 16000
    np.testing.assert_allclose(found[[32768 - 4096, 32768 + 4096]], [-1000, 1000], atol=128 * table.scale + 1)


def test_nan_gives_zero():
    assert not outputs(tables.build(on_arrays("log"), int16(2.0**-12), int16(0.001)))[:32000].any()


@pytest.mark.parametrize(("source", "result"), [("int8", "int16"), ("int16", "int8"), ("int8", "uint8")])
def test_other_types_are_refused(source, result):
    with pytest.raises(etx.ExportError, match=f"cannot turn {source} into {result}"):
        tables.build(np.sin, Quantization(1, 0, 0, 127, source), Quantization(1, 0, 0, 127, result))


TYPES, ZERO_POINTS = st.sampled_from(integer.RESCALE_TYPES), st.integers(-128, 127)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(TYPES, TYPES, st.floats(-40, 10), ZERO_POINTS, ZERO_POINTS, st.integers(0, 2**32))
def test_rescale_is_bit_exact(source, result, exponent, input_zero_point, output_zero_point, seed):
    scale = 2.0 ** (round(exponent) if seed % 3 == 0 else exponent)  # Powers of two have the most ties.
    reach = min(np.iinfo(source).max, 2 ** (integer.multiplier_and_shift(scale)[1] - 1) - 1)
    codes = np.append(np.random.default_rng(seed).integers(-reach, reach, 254), [-reach - 1, reach]).astype(source)
    arguments = (codes, scale, input_zero_point * (source == "int8"), output_zero_point * (result == "int8"), result)
    np.testing.assert_array_equal(integer.rescale(*arguments), reference_rescale(*arguments))


@pytest.mark.parametrize(
    ("side", "message"),
    [
        (Quantization(1, 0, 0, 255, "uint8"), "is uint8"),
        (Quantization(1, 3, -9, 9, "int16"), "int16 .* zero point 3, which must be 0"),
        (Quantization(1, -1, -9, 9, "int32"), "int32 .* zero point -1, which must be 0"),
        (Quantization(1, 128, -9, 9, "int8"), r"within -128\.\.127"),
    ],
)
def test_the_rules_of_rescale(side, message):
    for pair in ((side, int16(1)), (int16(1), side)):
        with pytest.raises(etx.ExportError, match=message):
            integer.check_rescale(*pair, "head")


def test_a_factor_that_rescale_leaves_undefined():
    with pytest.raises(etx.ExportError, match=r"at head .* out of range"):
        integer.check_rescale(int16(1), int16(1e-6), "head")
