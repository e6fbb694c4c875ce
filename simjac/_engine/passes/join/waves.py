"""Orders the stages that a derivative passes through."""

from collections.abc import Iterable, Sequence

from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Program, Stage, Sum, Term
from simjac._engine.passes.eliminate import partials


def differentiated_terms(stage: Sum) -> list[Term]:
    """Constant terms have no derivative, and nor has a coefficient added to a differential."""
    return [t for t in stage.terms if t.value.active and t.value.linear == stage.output.linear]


def _sources(stage: Stage, differentiation: int) -> Iterable[Buffer]:
    if isinstance(stage, Call):
        return [stage.inputs[i] for i in stage.differentiated_inputs()]
    found = partials.under((term.value for term in differentiated_terms(stage)), differentiation)
    return [node.data[0] for node in found if node.op == "load"]


def waves(program: Program, sinks: Iterable[Buffer], differentiation: int) -> list[list[Stage]]:
    """The stages under `sinks`, the last first. Each stage's users are all in earlier waves.

    Loops with the same lanes in one wave are eliminated as one graph, and so share their work.
    """
    depth = {program.producer[sink]: 0 for sink in sinks if sink in program.producer}
    found: dict[int, list[Stage]] = {}
    for stage in reversed(program.stages):
        if stage in depth:
            found.setdefault(depth[stage], []).insert(0, stage)
            for buffer in _sources(stage, differentiation):
                if (producer := program.producer.get(buffer)) is not None:
                    depth[producer] = max(depth.get(producer, 0), depth[stage] + 1)
    return [found[level] for level in sorted(found)]


def by_lanes(wave: Sequence[Stage]) -> list[list[tuple[Buffer, Term]]]:
    loops: dict[int, list[tuple[Buffer, Term]]] = {}
    for stage in wave:
        if isinstance(stage, Sum):
            for term in differentiated_terms(stage):
                loops.setdefault(term.lanes, []).append((stage.output, term))
    return list(loops.values())
