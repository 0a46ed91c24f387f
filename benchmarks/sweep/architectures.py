"""Which architectures the sweep takes, and how each is made small. No choice here looks at an export."""

import contextlib
import hashlib
import inspect
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import inputs
import timm
import torch
import torchvision
import transformers
import weights
from torch.utils.flop_counter import FlopCounterMode

CHOSEN = Path(__file__).with_name("chosen.txt")
COUNTS = {"transformers": 60, "timm": 30, "torchvision": 20}
_SIDE, _VOCABULARY = 64, 256
# The most that a setting of transformers may be, by the names that it goes under.
_WIDTHS = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size projection_dim word_embed_proj_dim "
    "encoder_hidden_size decoder_hidden_size output_hidden_size pooler_hidden_size hidden_size_global",
    128: "intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size mlp_dim dff "
    "max_position_embeddings n_positions",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads",
    16: "head_dim d_kv d_head rotary_dim",
}
_COUNTS = {
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
    224: "image_size",
    _VOCABULARY: "vocab_size",
}


@dataclass(frozen=True)
class Scale:
    """How large the models and their samples are. At real widths, only depths and counts are cut."""

    has_real_widths: bool
    most_parameters: int
    most_operations: float
    tokens: int
    sound: int
    calibration_samples: int
    evaluation_samples: int

    @property
    def limits(self) -> dict[str, int]:
        tables = [_COUNTS] if self.has_real_widths else [_COUNTS, _WIDTHS]
        return {name: most for table in tables for most, names in table.items() for name in names.split()}


SMALL = Scale(False, 40_000_000, 10e9, tokens=12, sound=4000, calibration_samples=16, evaluation_samples=8)
REAL = Scale(True, 60_000_000, 30e9, tokens=128, sound=32000, calibration_samples=2, evaluation_samples=1)


@dataclass(frozen=True)
class Built:
    """``outputs`` are the model's own on the evaluation samples."""

    model: torch.nn.Module
    calibration: list[dict[str, Any]]
    evaluation: list[dict[str, Any]]
    outputs: list[tuple[torch.Tensor, ...]]


def candidates(library: str) -> list[str]:
    """transformers' model types, and the families of the other two, in the order of their names' SHA-256."""
    if library == "transformers":
        names = list(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)
    else:
        names = timm.list_modules() if library == "timm" else list(_torchvision_families())
    return _shuffled(names)


def chosen() -> list[str]:
    """The sweep's architectures, in the order of their names' SHA-256."""
    return _shuffled(CHOSEN.read_text().split())


def _shuffled(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())


def build(library: str, name: str, scale: Scale = SMALL) -> Built:
    """The model and its samples. Raises unless it is small enough, and gives finite values in eager PyTorch."""
    torch.manual_seed(0)
    model, makers = {"transformers": _transformers, "timm": _timm, "torchvision": _torchvision}[library](name, scale)
    if sum(map(torch.numel, model.parameters())) > scale.most_parameters:
        raise ValueError("too many parameters")
    weights.wake(model.eval())
    errors = []
    for make in makers:
        try:
            return _with_samples(model, make, scale)
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else ValueError("its inputs are of no kind that the sweep makes")


@torch.no_grad()
def _with_samples(model: torch.nn.Module, make: Any, scale: Scale) -> Built:
    with FlopCounterMode(display=False) as counter:
        model.requires_grad_(False)(**make())  # The counter would hook gradients.
    model.requires_grad_(True)
    if counter.get_total_flops() > scale.most_operations:
        raise ValueError("too many operations")
    counts = scale.calibration_samples, scale.evaluation_samples
    calibration, evaluation = ([make() for _ in range(count)] for count in counts)
    weights.settle(model, calibration)
    outputs = [tuple(_tensors(model(**sample))) for sample in evaluation]
    if not outputs[0] or not all(x.numel() and x.isfinite().all() for x in _tensors(outputs)):
        raise ValueError("its outputs are empty or not finite")
    return Built(model, calibration, evaluation, outputs)


class Tensors(torch.nn.Module):
    """Returns the tensors among the model's outputs, without a cache. A lone one, such as logits, stays as it is."""

    def __init__(self, model: torch.nn.Module, **settings: Any) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, **given: Any) -> torch.Tensor | tuple[torch.Tensor, ...]:
        found = self.model(**given, **self.settings)
        return found if isinstance(found, torch.Tensor) else tuple(_tensors(found))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _shrink(config: Any, limits: dict[str, int]) -> None:
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, limits)
        elif type(value) is int and key in limits:
            setattr(config, key, min(value, limits[key]))
        elif type(value) is int and key.endswith(("_token_id", "_token_index")) and value >= _VOCABULARY:
            setattr(config, key, 1)
        elif key == "depths" and isinstance(value, list | tuple):
            config.depths = [min(depth, 2) for depth in value]
    for key in ("layer_types", "mlp_layer_types"):
        if isinstance(kinds := vars(config).get(key), list) and (count := getattr(config, "num_hidden_layers", 0)):
            setattr(config, key, list(itertools.islice(itertools.cycle(dict.fromkeys(kinds)), count)))


def _transformers(name: str, scale: Scale) -> tuple[torch.nn.Module, list[Any]]:
    config = transformers.AutoConfig.for_model(name)
    _shrink(config, scale.limits)
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > scale.most_parameters:
            raise ValueError("too many parameters")
    model = transformers.AutoModel.from_config(config).float()
    vision, audio = (getattr(config, key, None) or config for key in ("vision_config", "audio_config"))
    side = getattr(vision, "image_size", None) or 2 * _SIDE
    sides = side if isinstance(side, list | tuple) else (side, side)
    bins, frames = getattr(audio, "num_mel_bins", 80), 2 * getattr(audio, "max_source_positions", 32)
    kinds = {
        "input_ids": lambda: inputs.text(scale.tokens),
        "decoder_input_ids": lambda: inputs.text(scale.tokens // 2),
        "pixel_values": lambda: inputs.picture(getattr(vision, "num_channels", 3), *sides),
        "input_values": lambda: inputs.sound(scale.sound),
        "input_features": lambda: inputs.picture(1, bins, frames)[0],
    }
    taken = inspect.signature(model.forward).parameters
    names = [key for key in kinds if key in taken]

    def maker(keys: tuple[str, ...]) -> Any:
        chosen = {key: kinds[key] for key in keys}
        if "input_ids" in keys and "attention_mask" in taken:
            chosen["attention_mask"] = lambda: inputs.mask(scale.tokens)
        return lambda: {key: make() for key, make in chosen.items()}

    # As many kinds of input as it takes together.
    sets = [keys for size in range(len(names), 0, -1) for keys in itertools.combinations(names, size)]
    return Tensors(model, **({"use_cache": False} if "use_cache" in taken else {})), list(map(maker, sets))


def _smallest(names: list[str], make: Any) -> str:
    def size(name: str) -> float:
        with contextlib.suppress(Exception), torch.device("meta"):
            return sum(map(torch.numel, make(name).parameters()))
        return float("inf")

    # Sizing every variant of a large family takes a minute, and each trial would do it again.
    known = Path(tempfile.gettempdir(), "etx-sweep", hashlib.sha256(repr(names).encode()).hexdigest())
    if not known.exists():
        known.parent.mkdir(exist_ok=True)
        known.write_text(min(sorted(names), key=size))
    return known.read_text()


def _shallower(model: torch.nn.Module, make: Any) -> None:
    """Two blocks stay of each stage, if the model then still runs."""
    for stage in [layer for layer in model.modules() if type(layer) in (torch.nn.Sequential, torch.nn.ModuleList)]:
        blocks = dict(stage.named_children())
        shapes = {name: [parameter.shape for parameter in block.parameters()] for name, block in blocks.items()}
        repeats = [
            name for before, name in itertools.pairwise(blocks) if shapes[name] and shapes[name] == shapes[before]
        ]
        if dropped := [name for name in repeats if name not in list(blocks)[:2]]:
            stage._modules = {name: block for name, block in blocks.items() if name not in dropped}
            if type(stage) is torch.nn.ModuleList:
                stage._modules = {str(number): block for number, block in enumerate(stage._modules.values())}
            if not _runs(model, make):
                stage._modules = blocks


def _runs(model: torch.nn.Module, make: Any) -> bool:
    with contextlib.suppress(Exception), torch.no_grad():
        return any(True for _ in _tensors(model.eval()(**make())))
    return False


def _at_a_small_size(model: torch.nn.Module, makers: list[Any]) -> tuple[torch.nn.Module, list[Any]]:
    model = Tensors(model)
    make = next((make for make in makers if _runs(model, make)), makers[-1])
    _shallower(model, make)
    return model, [make]


def _timm(family: str, scale: Scale) -> tuple[torch.nn.Module, list[Any]]:
    model = timm.create_model(_smallest(timm.list_models(module=family), timm.create_model), num_classes=10)
    shapes = [(3, _SIDE, _SIDE), model.pretrained_cfg["input_size"]][scale.has_real_widths :]
    return _at_a_small_size(model, [lambda shape=shape: {"x": inputs.picture(*shape)} for shape in shapes])


def _torchvision_families() -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(exclude="quantized_*"):
        family = torchvision.models.get_model_builder(name).__module__.removeprefix("torchvision.models.")
        families.setdefault(family, []).append(name)
    return families


def _torchvision(family: str, scale: Scale) -> tuple[torch.nn.Module, list[Any]]:
    kind = family.rpartition(".")[0]
    settings: dict[str, Any] = {} if kind == "optical_flow" else {"num_classes": 10}
    settings |= {"weights_backbone": None} if kind in ("detection", "segmentation") else {}
    sides = (224, 320) if scale.has_real_widths else (_SIDE, 128, 224, 299)
    settings |= dict.fromkeys(["min_size", "max_size"], sides[1]) if kind == "detection" and "ssd" not in family else {}

    if kind == "detection":  # With random weights, no score would reach the threshold.
        settings |= {"box_score_thresh": 0, "rpn_post_nms_top_n_test": 20} if "rcnn" in family else {"score_thresh": 0}

    def make(name: str) -> torch.nn.Module:
        return torchvision.models.get_model(name, **settings)

    model = make(_smallest(_torchvision_families()[family], make))
    names = [key for key, item in inspect.signature(model.forward).parameters.items() if item.default is item.empty]

    def images(side: int) -> dict[str, Any]:
        shape = (3, 16, side, side) if kind == "video" else (3, side, side)
        return {key: list(inputs.pixels(*shape)) if kind == "detection" else inputs.picture(*shape) for key in names}

    return _at_a_small_size(model, [lambda side=side: images(side) for side in sides])
