"""Each of the tester's stages runs a step of the same pipeline as ``etx.export``."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from executorch.exir import EdgeProgramManager, to_edge
from torch.export import ExportedProgram

from etx._compat import executorch_compat, torch_compat
from etx.data.samples import split_call
from etx.errors import UsageError, boundary
from etx.graph import control_flow, programs
from etx.job.method import Method
from etx.pipeline import report
from etx.pipeline import run as pipeline
from etx.spec.recipe import LoweringRecipe, QuantizationRecipe
from etx.steps import passes
from etx.steps.lower import lower
from etx.steps.lower.serialize import describe, serialize
from etx.testing.session import Session


class StageType(enum.Enum):
    QUANTIZE = "quantize"
    EXPORT = "export"
    RUN_PASSES = "run_passes"
    TO_EDGE = "to_edge"
    TO_EDGE_TRANSFORM_AND_LOWER = "to_edge_transform_and_lower"
    PARTITION = "partition"
    TO_EXECUTORCH = "to_executorch"
    SERIALIZE = "serialize"


class Stage:
    """The base class of stages. Override ``run``, which gets a copy of the last artifact and sets ``self.artifact``."""

    kind: ClassVar[StageType]
    artifact: Any = None
    _session: Session

    def stage_type(self) -> StageType:
        return self.kind

    def run(self, artifact: Any, inputs: Any = None) -> None:
        raise NotImplementedError


@dataclasses.dataclass
class Quantize(Stage):
    """This stage produces a quantized module. By default it uses the recipe's quantizer and calibrates on the example.

    With ``is_qat``, ``train(model)`` trains the model. The default only runs the samples through it in training mode.
    """

    kind = StageType.QUANTIZE
    quantizer: Any = None
    quantization_config: Any = None
    _: dataclasses.KW_ONLY
    calibration_samples: Iterable[Any] | None = None
    is_qat: bool = False
    train: Callable[[Any], object] | None = None

    def run(self, artifact: torch.nn.Module, inputs: Any = None) -> None:
        session = self._session
        samples = [inputs] if self.calibration_samples is None else list(self.calibration_samples)
        self._choose_quantization(session, self.train or functools.partial(_run_all, samples))
        method = session.capture(artifact, calibration=samples)
        session.method, module = pipeline.convert(method, session.plan, session.recorder)
        session.is_converted = module is not None
        self.artifact = module or torch_compat.unlift(programs.copied(method.program))

    def _choose_quantization(self, session: Session, train: Callable[[Any], object]) -> None:
        is_qat, request = self.is_qat or self.train is not None, session.request
        if is_qat and self.quantizer is None and isinstance(request.recipe, str):
            session.replan(options={**request.options, "qat": True}, train=train)
        recipe = session.plan.recipe.quantization_recipe or QuantizationRecipe()
        if self.quantizer is not None:
            if self.quantization_config is not None:
                self.quantizer.set_global(self.quantization_config)
            recipe = dataclasses.replace(recipe, quantizers=[self.quantizer], ao_quantization_configs=None)
        if not recipe.quantizers and not recipe.ao_quantization_configs:
            raise UsageError(
                f"{session.plan.context.recipe} does not quantize.", "Give a quantizer, or a recipe that has one."
            )
        session.set_recipe(quantization_recipe=dataclasses.replace(recipe, is_qat=is_qat or recipe.is_qat))
        session.set_request(train=train)


def _run_all(samples: Sequence[Any], model: torch.nn.Module) -> None:
    for args, kwargs in map(split_call, samples):
        model(*args, **kwargs)


@dataclasses.dataclass
class Export(Stage):
    """This stage produces a flat ``ExportedProgram``, on which the ``aten`` and ``quantized`` passes have run."""

    kind = StageType.EXPORT
    dynamic_shapes: Any = None

    def run(self, artifact: torch.nn.Module, inputs: Any = None) -> None:
        session, method = self._session, self._session.method
        if method is None:
            session.set_recipe(quantization_recipe=None)
            shapes = session.request.dynamic_shapes if self.dynamic_shapes is None else self.dynamic_shapes
            method = session.capture(artifact, dynamic_shapes=shapes)
        elif self.dynamic_shapes is not None:
            raise UsageError("The quantize stage has fixed the shapes.", "Give dynamic_shapes to the Tester.")
        converted: Any = artifact if session.is_converted else None
        method = session.method = pipeline.quantize(method, converted, session.plan, session.recorder)
        report.quantization([method], session.plan.recipe.quantization_recipe, session.plan.context)
        self.artifact = method.program


@dataclasses.dataclass
class ToEdge(Stage):
    """This stage produces an ``EdgeProgramManager``, on which no ``edge`` pass has run yet."""

    kind = StageType.TO_EDGE
    edge_compile_config: Any = None

    def run(self, artifact: ExportedProgram, inputs: Any = None) -> None:
        self._session.set_lowering(edge_compile_config=self.edge_compile_config)
        recipe = self._session.plan.recipe.lowering_recipe or LoweringRecipe()
        config = lower.edge_config(recipe, [artifact])
        with boundary("Conversion to the Edge dialect failed", code="lowering-failed"):
            self.artifact = to_edge(artifact, compile_config=config)


@dataclasses.dataclass
class RunPasses(Stage):
    """This stage runs ``pass_list`` (full names, pass objects or classes) and then ``pass_functions`` on the graph."""

    kind = StageType.RUN_PASSES
    pass_list: Sequence[Any] | None = None
    pass_functions: Sequence[Callable[[ExportedProgram], ExportedProgram]] | None = None

    def run(self, artifact: ExportedProgram | EdgeProgramManager, inputs: Any = None) -> None:
        session, is_edge = self._session, isinstance(artifact, EdgeProgramManager)
        program = artifact.exported_program() if is_edge else artifact  # type: ignore[union-attr]
        method = dataclasses.replace(session.captured(), program=program)
        functions = [lambda _, program, function=item: function(program) for item in self.pass_functions or ()]
        for item in (*(self.pass_list or ()), *functions):
            method = passes.run_passes(method, [_instantiate(item, method)], session.plan.context, session.recorder)
        session.method = method
        self.artifact = executorch_compat.with_program(artifact, method.program) if is_edge else method.program


def _instantiate(item: Any, method: Method) -> Any:
    """Instantiate ``item`` if it is a pass class, with the program if its constructor takes one."""
    if not isinstance(item, type):
        return item
    return item(method.program) if "exported_program" in inspect.signature(item).parameters else item()


@dataclasses.dataclass
class ToEdgeTransformAndLower(Stage):
    """This stage produces a lowered ``EdgeProgramManager``. None keeps the recipe's setting, and ``[]`` clears it."""

    kind = StageType.TO_EDGE_TRANSFORM_AND_LOWER
    partitioners: Sequence[Any] | None = None
    edge_compile_config: Any = None
    transform_passes: Sequence[Any] | None = None
    generate_etrecord: bool = False

    def run(self, artifact: ExportedProgram, inputs: Any = None) -> None:
        session, method = self._session, self._session.captured()
        session.set_lowering(
            partitioners=self.partitioners,
            edge_compile_config=self.edge_compile_config,
            edge_transform_passes=self.transform_passes,
        )
        method = dataclasses.replace(method, program=artifact)
        session.lowered = pipeline.lower([method], session.plan, session.recorder, self.generate_etrecord)
        (session.method,) = session.lowered.methods
        self.artifact = session.lowered.manager


@dataclasses.dataclass
class Partition(Stage):
    """This stage runs the recipe's ``edge`` passes, and then ``partitioner`` or else the recipe's partitioners."""

    kind = StageType.PARTITION
    partitioner: Any = None

    def run(self, artifact: EdgeProgramManager, inputs: Any = None) -> None:
        session, method = self._session, self._session.captured()
        session.set_lowering(partitioners=self.partitioner and [self.partitioner])
        plan, recorder = session.plan, session.recorder
        partitioners = (plan.recipe.lowering_recipe or LoweringRecipe()).partitioners or ()

        def partitioning() -> tuple[EdgeProgramManager, list[Method]]:
            stage = lower.EdgeStage(method, plan.passes_of("edge"), plan.context, recorder)
            manager = executorch_compat.with_program(artifact, stage.call(artifact.exported_program()).exported_program)
            return functools.reduce(EdgeProgramManager.to_backend, partitioners, manager), [stage.method]

        session.lowered = lower.run_lowering(partitioning, plan, recorder)
        (session.method,) = session.lowered.methods
        self.artifact = session.lowered.manager


@dataclasses.dataclass
class ToExecutorch(Stage):
    """This stage produces an ``ExecutorchProgramManager``."""

    kind = StageType.TO_EXECUTORCH
    config: Any = None

    def run(self, artifact: EdgeProgramManager, inputs: Any = None) -> None:
        session = self._session
        if self.config is not None:
            session.set_recipe(executorch_backend_config=self.config)
        if control_flow.find_flows(artifact.exported_program()):  # No partitioner has run, so its bodies are missing.
            lower.finish(artifact, [session.captured()], lower.on_the_cpu(session.plan), session.recorder)
        program = serialize(lower.account(artifact), session.plan, session.recorder)
        session.serialized = describe(program, session.plan)
        self.artifact = session.serialized.manager


@dataclasses.dataclass
class Serialize(Stage):
    """This stage produces the program's bytes."""

    kind = StageType.SERIALIZE

    def run(self, artifact: Any, inputs: Any = None) -> None:
        self.artifact = bytes(artifact.buffer)


def copy_of(artifact: Any) -> Any:
    """Return a copy of an artifact, because stages, including ExecuTorch's, change the graphs that they are given."""
    if isinstance(artifact, ExportedProgram):
        return programs.copied(artifact, weights=True)
    if isinstance(artifact, EdgeProgramManager):
        return executorch_compat.with_program(artifact, programs.copied(artifact.exported_program(), weights=True))
    return copy.deepcopy(artifact) if isinstance(artifact, torch.fx.GraphModule) else artifact
