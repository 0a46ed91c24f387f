"""These pydantic models define what a manifest must hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Discriminator, Field, NonNegativeInt, PositiveInt, Tag

from etx.program import side_files

_DTYPE = r"^(bool|u?int([1-8]|16|32|64)|bfloat16|float(16|32|64)|complex(32|64|128)|(float[48]_|bits|qu?int)\w+)$"


class _Section(pydantic.BaseModel):
    # Later releases and plugins add keys without a new format number.
    model_config = pydantic.ConfigDict(extra="allow", allow_inf_nan=False, strict=True, defer_build=True)


class _Axis(_Section):
    name: str
    min: NonNegativeInt
    max: int
    step: PositiveInt = 1

    @pydantic.model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is larger than max")
        return self


class _Encoding(_Section):
    scale: float = Field(gt=0)
    zero_point: int = Field(ge=-(2**63), lt=2**63)
    min: int = Field(ge=-(2**63))
    max: int = Field(lt=2**63)


_Size = Annotated[
    Annotated[NonNegativeInt, Tag("size")] | Annotated[_Axis, Tag("axis")],
    Discriminator(lambda value: "axis" if isinstance(value, dict | _Axis) else "size"),
]


class _Output(_Section):
    name: str
    dtype: str = Field(pattern=_DTYPE)
    shape: Sequence[_Size | None]

    @pydantic.model_validator(mode="after")
    def _has_a_whole_encoding(self) -> Self:
        if "scale" in (extra := self.model_extra or {}):
            encoding = _Encoding.model_validate(extra)
            if encoding.min > encoding.max:
                raise ValueError("min is larger than max")
        return self


class _Input(_Output):
    shape: Sequence[_Size]


class _Parameter(_Section):
    name: str
    position: NonNegativeInt | None
    structure: dict[str, Any]


class _Method(_Section):
    inputs: list[_Input]
    outputs: list[_Output]
    parameters: list[_Parameter]
    returns: dict[str, Any]

    @pydantic.model_validator(mode="after")
    def _places_each_tensor(self) -> Self:
        taken = [index for parameter in self.parameters for index in _tensor_indices(parameter.structure)]
        if sorted(taken) != list(range(len(self.inputs))):
            raise ValueError("parameters must hold each input once")
        if set(_tensor_indices(self.returns)) != set(range(len(self.outputs))):
            raise ValueError("returns must hold each output")
        positions = [parameter.position for parameter in self.parameters if parameter.position is not None]
        if len(set(positions)) < len(positions):
            raise ValueError("two parameters have one position")
        return self


def _tensor_indices(structure: Any) -> Iterator[int]:
    """Yield the tensor indices in a structure. Raise ValueError unless it has a form that ``structure.py`` lists."""
    match structure:
        case {"tensor": int(index)} if not isinstance(index, bool):
            yield index
        case {"constant": None | int() | float() | str() | {"float": "nan" | "inf" | "-inf"}}:
            pass
        case {"tuple": list(items)} | {"list": list(items)}:
            for item in items:
                yield from _tensor_indices(item)
        case (
            {"dict": list(pairs)} | {"namedtuple": list(pairs), "type": str()} | {"record": list(pairs), "type": str()}
        ):
            if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int) for pair in pairs):
                raise ValueError("a structure has an entry that is not a key and a structure")
            if len(dict(pairs)) < len(pairs):
                raise ValueError("a structure has one key twice")
            for _, item in pairs:
                yield from _tensor_indices(item)
        case _:
            raise ValueError(f"{str(structure)[:60]} is not a structure")
    if len(structure.keys() & {"tensor", "constant", "tuple", "list", "dict", "namedtuple", "record"}) > 1:
        raise ValueError("a structure is of two kinds")


class _Fallback(_Section):
    op: str
    count: int
    modules: list[str]
    reason: str


class _Share(_Section):
    partitions: int
    delegated_ops: int


class _Delegation(_Share):
    backends: dict[str, _Share] | None = None
    fallback: list[_Fallback]


class _Quantization(_Section):
    weight_share: float
    calibration: str | None = None
    calibration_samples: int = 0


class _Verification(_Section):
    status: Literal["passed", "unverified"]
    runner: str | None = None
    samples: int = 0
    data: str | None = None
    sqnr_db: float | None = None
    max_abs_error: float | None = None
    top1_agreement: float | None = None
    note: str = ""


class _Answer(_Section):
    shape: list[NonNegativeInt]
    base64: str


class _Tensors(_Section):
    names: str
    values: str


class _Range(_Section):
    min: float = Field(ge=-1e38)
    max: float = Field(le=1e38)
    mean: float | None = None
    deviation: Annotated[float, Field(ge=0)] | None = None
    is_index: bool = False

    @pydantic.model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max:
            raise ValueError("min is not less than max")
        if self.is_index and (self.min or self.max < 1):
            raise ValueError("indices must run from 0 to 1 or more")
        return self


class Manifest(_Section):
    format: int
    recipe: str
    options: dict[str, Any]
    passes: list[str]
    bytes: int
    sha256: str
    versions: dict[str, str]
    methods: dict[str, _Method] = Field(min_length=1)
    operators: list[str]
    backends: list[str]
    delegation: _Delegation
    quantization: _Quantization
    verification: _Verification
    warnings: list[str]
    notes: list[str]
    # The first release wrote none of these.
    warning_codes: list[str] | None = None
    plugins: list[str] | None = None
    cpu_recipe: str | None = None
    pass_results: dict[str, str] | None = None
    pass_notes: dict[str, list[str]] | None = None
    constant_methods: dict[str, bool | int | float | str | list[bool | int | float | str]] | None = None
    logits_method: str | None = None
    largest_outlier: Annotated[float, Field(ge=1)] | None = None
    model_weights: str | None = None
    model_tensors: _Tensors | None = None
    withheld_model_options: list[str] | None = None
    input_ranges: dict[str, dict[str, _Range]] | None = None
    answers_by_inputs: dict[str, dict[str, list[list[_Answer]]]] | None = None
    model_scheme: str | None = None
    model_options: dict[str, bool | int | str] | None = None
    known_answers: dict[str, list[list[_Answer]]] | None = None
    shared_state: list[str] | None = None
    files: dict[Annotated[str, Field(pattern=side_files.NAME)], str] | None = None

    @pydantic.model_validator(mode="after")
    def _names_a_method(self) -> Self:
        if self.logits_method not in (None, *self.methods):
            raise ValueError("logits_method is no method")
        return self
