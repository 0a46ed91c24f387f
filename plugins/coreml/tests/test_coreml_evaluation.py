"""The evaluator's own operators agree with coremltools' value inference, or else with PyTorch."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import etx
from etx_plugin_coreml import _compat, host
from etx_plugin_coreml._compat import ct, mb
from etx_plugin_coreml.evaluation import operators
from etx_plugin_coreml.evaluation.function import Evaluator

RANDOM = np.random.default_rng(0)
X, ROW, CHANNELS = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(2, 3, 4, 6), (6,), (3,)])
T, INDEX = torch.from_numpy(X), np.array([[2, 0], [1, 1]], np.int32)

INFERRED = {
    "gelu": lambda x: mb.gelu(x=x, mode="SIGMOID_APPROXIMATION"),
    "erf": lambda x: mb.erf(x=x),
    "elu": lambda x: mb.elu(x=x, alpha=0.3),
    "softplus_parametric": lambda x: mb.softplus_parametric(x=x, alpha=CHANNELS, beta=CHANNELS[::-1].copy()),
    "softmax": lambda x: mb.softmax(x=x, axis=1),
    "layer_norm": lambda x: mb.layer_norm(x=x, axes=[1], gamma=CHANNELS, beta=CHANNELS, epsilon=0.1),
    "linear": lambda x: mb.linear(x=mb.reshape(x=x, shape=[-1, 6]), weight=X[0, 0], bias=ROW[:4]),
    "matmul": lambda x: mb.matmul(x=x, y=x, transpose_x=True),
    "attention": lambda x: mb.scaled_dot_product_attention(query=x, key=x, value=x, attn_mask=X[0, 0, :, :4]),
    "gather": lambda x: mb.gather(x=x, indices=INDEX, axis=2, batch_dims=1),
    "split": lambda x: mb.split(x=x, split_sizes=[1, 5], axis=-1)[1],
    "quantize": lambda x: mb.quantize(input=x, scale=np.abs(CHANNELS) / 200, axis=1, output_dtype="int8"),
}
IN_PYTORCH = {
    "same": (
        lambda x: mb.conv(x=x, weight=X[:, :, :2, :2].copy(), pad_type="same"),
        lambda: F.conv2d(F.pad(T, (0, 1, 0, 1)), T[:, :, :2, :2]),
    ),
    "instance_norm": (lambda x: mb.instance_norm(x=x, epsilon=0.1), lambda: F.instance_norm(T, eps=0.1)),
    "interleave": (
        lambda x: mb.concat(values=[x, mb.abs(x=x)], axis=1, interleave=True),
        lambda: torch.stack([T, T.abs()], 2).flatten(1, 2),
    ),
    "threshold": (lambda x: mb.thresholded_relu(x=x, alpha=0.5), lambda: F.threshold(T, 0.5, 0)),
    "crop": (lambda x: mb.crop(x=x, crop_height=[1, 0], crop_width=[2, 1]), lambda: T[..., 1:, 2:-1]),
    "einsum": (
        lambda x: mb.einsum(values=(x, mb.transpose(x=x, perm=[0, 3, 2, 1])), equation="nchw,nwhu->nchu"),
        lambda: torch.einsum("nchw,nuhw->nchu", T, T),
    ),
    "one_hot": (
        lambda x: mb.one_hot(indices=mb.reduce_argmax(x=x, axis=1), one_hot_vector_size=3, axis=1),
        lambda: F.one_hot(T.argmax(1), 3).permute(0, 3, 1, 2),
    ),
}


def built(function):
    with _compat.building():
        return mb.program([mb.TensorSpec(X.shape)], opset_version=ct.target.iOS18)(function).functions["main"]


def evaluated(function):
    (result,) = Evaluator(built(function))({"x": X}).values()
    return result


@pytest.mark.parametrize("name", INFERRED)
def test_against_value_inference(name):
    (folded,) = built(lambda x: INFERRED[name](mb.const(val=X.copy()))).outputs
    np.testing.assert_allclose(evaluated(INFERRED[name]), folded.val, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_against_pytorch(name):
    function, expected = IN_PYTORCH[name]
    np.testing.assert_allclose(evaluated(function), expected(), rtol=1e-4, atol=1e-5)


def test_each_operator_that_the_frontend_emits_has_an_evaluation():
    """The others come only from operators that the Edge dialect has not, or that stay on the CPU."""
    frontend = Path(ct.__file__).parent / "converters/mil/frontend"
    sources = [frontend / "_utils.py", *frontend.glob("torch/*ops.py"), *frontend.glob("torch/ssa_passes/*.py")]
    emitted = {name for source in sources for name in re.findall(r"\bmb\.(\w+)\(", source.read_text())}
    others = "const.*|complex.*|torch_.*|list_.*|random_.*|cond|while_loop|rnn|gru|lstm|affine|non_maximum_suppression"
    emitted = {name for name in emitted - {"scope", "set_before_op"} if hasattr(mb, name)}
    assert {name for name in emitted - operators.KNOWN if not re.fullmatch(others, name)} == set()


def test_an_operator_without_an_evaluation_is_named():
    with pytest.raises(etx.UnavailableError, match="local_response_norm"):
        Evaluator(built(lambda x: mb.local_response_norm(x=x, size=3)))


@pytest.mark.parametrize(("release", "target", "has"), [("", 15, False), ("14.6.1", 17, True), ("14.6.1", 18, False)])
def test_a_mac_verifies_on_core_ml_if_it_is_new_enough(monkeypatch, release, target, has):
    monkeypatch.setattr("platform.mac_ver", lambda: (release, ("", "", ""), ""))
    assert host.has_core_ml(target) == has
