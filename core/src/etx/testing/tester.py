"""``Tester`` is a test harness whose stages and checks can be chained."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from executorch.exir import EdgeCompileConfig
from torch.export import ExportedProgram

from etx.errors import UsageError
from etx.graph import programs
from etx.graph.nodes import op_name
from etx.job.method import Function, Method
from etx.job.plan import make_plan
from etx.job.request import Request
from etx.program.saving.kinds import FileKind
from etx.runtime.child import Child
from etx.spec.recipe import ExportRecipe
from etx.steps.capture.isolate import copy_for_inference
from etx.steps.environment import exporting
from etx.testing import comparison, stages
from etx.testing.session import Session
from etx.testing.stages import Stage, StageType
from etx.verification.verify import choose_runner

_T = StageType
# Each stage maps to the stages that may come just before it. After run_passes, the stage before it still counts.
_ALLOWED_BEFORE: dict[StageType, tuple[StageType | None, ...]] = {
    _T.QUANTIZE: (None,),
    _T.EXPORT: (None, _T.QUANTIZE),
    _T.RUN_PASSES: (_T.EXPORT, _T.TO_EDGE, _T.TO_EDGE_TRANSFORM_AND_LOWER, _T.PARTITION),
    _T.TO_EDGE: (_T.EXPORT,),
    _T.TO_EDGE_TRANSFORM_AND_LOWER: (_T.EXPORT,),
    _T.PARTITION: (_T.TO_EDGE,),
    _T.TO_EXECUTORCH: (_T.TO_EDGE_TRANSFORM_AND_LOWER, _T.PARTITION, _T.TO_EDGE),
    _T.SERIALIZE: (_T.TO_EXECUTORCH,),
}


def _is_dump(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"(?s).{4}ET[0-9]{2}|\s*(def forward\(|torch\.fx\.)", file.read(64)))


_DUMP = FileKind(description="a program or a graph's code", recognizes=_is_dump, default_name="artifact")


class _OrderError(UsageError, AssertionError):
    """The stages were called in the wrong order. This is also an ``AssertionError``, as in ExecuTorch's harness."""


class Tester:
    """A tester takes ``module`` through ``recipe`` one stage at a time. Each stage and check returns the tester.

    The method for a stage takes a stage object, or the arguments to build one. ``stage_classes`` replaces the classes
    that are built from arguments. Without ``quantize()``, the module is exported in float, whatever the recipe.
    """

    __test__ = False  # Otherwise pytest would collect this class because of its name.

    def __init__(
        self,
        module: torch.nn.Module,
        example_inputs: Any,
        recipe: str | ExportRecipe | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        passes: Sequence[str] = (),
        skip_passes: Sequence[str] = (),
        stage_classes: Mapping[Any, Any] | None = None,
    ) -> None:
        request = Request(
            model=module,
            example_inputs=example_inputs,
            recipe=ExportRecipe() if recipe is None else recipe,
            options=options or {},
            dynamic_shapes=dynamic_shapes,
            passes=passes,
            skip_passes=skip_passes,
        )
        self._session = Session(request, make_plan(request, has_training=False))
        self._classes = {stage.kind: stage for stage in Stage.__subclasses__() if stage.__module__ == stages.__name__}
        self._classes |= {_stage_type(kind): stage for kind, stage in (stage_classes or {}).items()}
        self._artifacts: dict[StageType, Any] = {}
        self._reached: StageType | None = None

    @property
    def warnings(self) -> list[str]:
        """The warnings that an export would have issued so far."""
        return list(self._session.plan.context.warnings)

    def quantize(self, *stage: Any, **arguments: Any) -> Self:
        return self._run(_T.QUANTIZE, stage, arguments)

    def export(self, *stage: Any, **arguments: Any) -> Self:
        return self._run(_T.EXPORT, stage, arguments)

    def to_edge(self, *stage: Any, **arguments: Any) -> Self:
        return self._run(_T.TO_EDGE, stage, arguments)

    def run_passes(self, *stage: Any, **arguments: Any) -> Self:
        return self._run(_T.RUN_PASSES, stage, arguments)

    def partition(self, *stage: Any, **arguments: Any) -> Self:
        return self._run(_T.PARTITION, stage, arguments)

    def to_edge_transform_and_lower(self, *stage: Any, **arguments: Any) -> Self:
        if stage and isinstance(stage[0], EdgeCompileConfig):
            stage, arguments = stage[1:], arguments | {"edge_compile_config": stage[0]}
        return self._run(_T.TO_EDGE_TRANSFORM_AND_LOWER, stage, arguments)

    def to_executorch(self, *stage: Any, **arguments: Any) -> Self:
        return self._run(_T.TO_EXECUTORCH, stage, arguments)

    def serialize(self, *stage: Any, **arguments: Any) -> Self:
        return self._run(_T.SERIALIZE, stage, arguments)

    def _run(self, kind: StageType, given: tuple[Any, ...], arguments: dict[str, Any]) -> Self:
        if self._reached not in _ALLOWED_BEFORE[kind]:
            first = " or ".join(f"{other.value}()" if other else "nothing" for other in _ALLOWED_BEFORE[kind])
            last = f"{self._reached.value}()" if self._reached else "no stage"
            raise _OrderError(f"{kind.value}() cannot follow {last}.", f"What must come just before it is {first}.")
        if given and hasattr(given[0], "stage_type"):
            stage = given[0]
            if _stage_type(stage.stage_type()) != kind:
                raise UsageError(f"{kind.value}() was given a {type(stage).__name__}.", "Give a stage of its kind.")
            vars(stage).update(arguments)
        else:
            stage = self._classes[kind](*given, **arguments)
        stage._session = self._session
        request = self._session.request
        with exporting(self._session.plan):
            # The pipeline copies the module itself, but a custom stage might not.
            is_ours = type(stage).__module__ == stages.__name__
            module = request.model if is_ours or self._artifacts else copy_for_inference(request.model)
            stage.run(stages.copy_of(self.get_artifact()) if self._artifacts else module, inputs=request.example_inputs)
        self._artifacts.pop(kind, None)
        self._artifacts[kind] = stage.artifact
        self._reached = self._reached if kind == _T.RUN_PASSES else kind
        return self

    def get_artifact(self, stage: StageType | str | None = None) -> Any:
        """Return the artifact that a stage produced. The default is the last stage."""
        kind = next(reversed(self._artifacts), _T.EXPORT) if stage is None else _stage_type(stage)
        if kind not in self._artifacts:
            raise _OrderError(f"{kind.value}() has not run.", f"Call {kind.value}() first.")
        return self._artifacts[kind]

    def dump_artifact(self, path: str | os.PathLike[str] | None = None, stage: StageType | str | None = None) -> Self:
        """Print a stage's graph, or write it to ``path``. After ``serialize()``, the file holds the program."""
        artifact = self.get_artifact(stage)
        if path is None:
            print(self._graph(stage).code)
        else:
            content = artifact if isinstance(artifact, bytes) else self._graph(stage).code.encode()
            _DUMP.save(path, content)
        return self

    def check(self, texts: Iterable[str] | str) -> Self:
        """Assert that each text occurs in the code of the last graph."""
        missing = [text for text in _as_list(texts) if text not in self._graph().code]
        return self._require([f"{text} is not in the graph" for text in missing])

    def check_not(self, texts: Iterable[str] | str) -> Self:
        """Assert that none of the texts occurs in the code of the last graph."""
        return self._require([f"{text} is in the graph" for text in _as_list(texts) if text in self._graph().code])

    def check_count(self, counts: Mapping[str, int]) -> Self:
        """Assert how often each text occurs in the code of the last graph."""
        return self._require_counts(counts, {text: self._graph().code.count(text) for text in counts})

    def check_node_count(self, counts: Mapping[Any, int]) -> Self:
        """Assert how often each operator is called. A key may be a name like ``aten.add.Tensor``, in any dialect."""
        calls = [node for node in self._graph().graph.nodes if node.op == "call_function"]
        found = collections.Counter([*(node.target for node in calls), *map(op_name, calls)])
        return self._require_counts(counts, found)

    def _require_counts(self, wanted: Mapping[Any, int], found: Mapping[Any, int]) -> Self:
        return self._require(
            [f"{key} is there {found[key]} times, not {count}" for key, count in wanted.items() if found[key] != count]
        )

    def _require(self, problems: list[str]) -> Self:
        if problems:
            last = next(reversed(self._artifacts)).value
            raise AssertionError(f"After {last}(): {'; '.join(problems)}.\n{self._graph().code}")
        return self

    def _graph(self, stage: StageType | str | None = None) -> torch.fx.GraphModule:
        artifact = self.get_artifact(stage)
        artifact = self.get_artifact(_T.TO_EXECUTORCH) if isinstance(artifact, bytes) else artifact
        return artifact if isinstance(artifact, torch.fx.GraphModule) else _program(artifact).graph_module

    def run_method_and_compare_outputs(
        self,
        stage: StageType | str | None = None,
        inputs: Any = None,
        num_runs: int = 1,
        atol: float = 1e-3,
        rtol: float = 1e-3,
        qtol: float = 0,
        *,
        against_float: bool = False,
    ) -> Self:
        """Run a stage's artifact, by default the last, and assert that its outputs match the reference outputs.

        A program runs on the recipe's runner, and a graph in PyTorch. The reference is the module. After ``quantize()``
        it is the export stage's graph, unless ``against_float`` is set. ``qtol`` adds that many quantization steps of
        an output to ``atol``. Without ``inputs``, the comparison runs on the example, at the bounds of dynamic axes,
        and on ``num_runs - 1`` shuffles of the example's floats.
        """
        artifact, exported = self.get_artifact(stage), self.get_artifact(_T.EXPORT)
        with exporting(self._session.plan):
            method = self._session.captured()
            is_float = against_float or _T.QUANTIZE not in self._artifacts
            reference = method.reference() if is_float else programs.eager(exported)
            steps = comparison.output_steps(exported)
            with self._function(artifact, method) as run:
                made = comparison.made_from_example(method, num_runs - 1)
                for sample in made if inputs is None else comparison.given(method, [inputs]):
                    columns = (method.signature.outputs, run(sample.tensors), reference(sample.tensors), steps)
                    for spec, actual, expected, step in zip(*columns, strict=True):
                        name = f"On {sample.label}, {spec.name}"
                        comparison.assert_close(name, actual, expected, atol + qtol * step, rtol)
        return self

    @contextlib.contextmanager
    def _function(self, artifact: Any, method: Method) -> Iterator[Function]:
        if isinstance(artifact, torch.fx.GraphModule):
            yield programs.eager(self.get_artifact(_T.EXPORT))
        elif not isinstance(artifact, bytes) and not hasattr(artifact, "buffer"):
            function = programs.eager(_program(artifact))
            is_lowered = self._session.lowered is not None and artifact is self._session.lowered.manager
            yield (lambda tensors: method.signature.run(function, tensors)) if is_lowered else function
        else:
            runner = choose_runner(self._session.plan.owner, self._session.serialized, self._session.plan.context)
            with Child() as child:
                run = child.load(runner, bytes(getattr(artifact, "buffer", artifact)), method.name)
                yield lambda tensors: method.signature.run(run, tensors)


def _stage_type(stage: Any) -> StageType:
    """Return the ``StageType`` with the same name as ``stage``, so that ExecuTorch's own enum is accepted too."""
    name = getattr(stage, "name", str(stage)).upper()
    if name not in StageType.__members__:
        raise UsageError(f"There is no stage {stage}.", f"The stages are: {', '.join(k.value for k in StageType)}.")
    return StageType[name]


def _as_list(texts: Iterable[str] | str) -> Iterable[str]:
    return [texts] if isinstance(texts, str) else texts


def _program(artifact: Any) -> ExportedProgram:
    return artifact if isinstance(artifact, ExportedProgram) else artifact.exported_program()
