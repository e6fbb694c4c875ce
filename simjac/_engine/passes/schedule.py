"""Keeps the stages that the results need, and fuses the sums that can run together."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from simjac._engine import tuning
from simjac._engine.ir import verify
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import FINAL, LEAVES, ONCE, Buffer, Node, reachable
from simjac._engine.ir.program import Call, Program, Stage, Sum
from simjac._engine.passes import rims, scales, strict

Step = Kernel | Call


class _Evaluator:
    """Rewrites nodes without the markers that steer differentiation."""

    def __init__(self, nodes: Builder, keep_rules: bool, stored: Collection[Node] = ()) -> None:
        self._nodes, self._keep_rules, self._stored = nodes, keep_rules, stored
        self._plain: dict[Node, Node] = {}

    def _is_dropped(self, node: Node) -> bool:
        if self._keep_rules and (node.op == "stop" and node.data is not ONCE or node.data is FINAL):
            return False
        return node.op in ("carry", "ruled", "stop")

    def _operands(self, node: Node) -> Sequence[Node]:
        if node.op == "ruled" and self._is_dropped(node):
            return [node.args[node in self._stored if node.data is ONCE else self._keep_rules]]
        return node.args[:1] if node.op == "carry" else node.args

    def __call__(self, root: Node) -> Node:
        plain = self._plain
        if root not in plain:
            for node in reachable(
                [root], lambda n: [a for a in self._operands(n) if a not in plain]
            ):
                args = tuple(plain[arg] for arg in self._operands(node))
                if self._is_dropped(node):
                    plain[node] = args[0]
                else:
                    plain[node] = node if args == node.args else self._nodes.rebuild(node, args)
        return plain[root]

    def with_copies(self, among: Collection[Node]) -> set[Node]:
        """The markers met so far that offer a stored copy of one of these."""
        return {old for old, new in self._plain.items() if old.data is ONCE and new in among}


def _kernel(sums: Sequence[Sum], stores: dict[Sum, list[tuple[int, Store]]]) -> Kernel:
    loops: dict[int, Loop] = {}
    for stage in sums:
        for lanes, store in stores[stage]:
            loops.setdefault(lanes, Loop(lanes, [])).stores.append(store)
    bases = {stage.output: stage.base for stage in sums if stage.base}
    return Kernel([s.output for s in sums], [s.fill for s in sums], list(loops.values()), bases)


def _with_scales_moved(nodes: Builder, kernel: Kernel) -> Kernel:
    loops, marked = [], set[Node]()
    for loop in kernel.loops:
        if loop.lanes < tuning.FEW_LANES:
            loops.append(loop)
            marked.update(kernel.strict.intersection(loop.nodes))
            continue
        new = scales.moved(nodes, loop, kernel.strict)
        loops.append(loop.rewritten(new))
        marked.update(new[node] for node in loop.nodes if node in kernel.strict)
    return replace(kernel, loops=loops, strict=frozenset(marked))


def _is_copy(
    program: Program, output: Buffer, stores: list[tuple[int, Store]], sources: list[Buffer]
) -> bool:
    """`stop_gradient` of a stored array leaves such a sum, once its marker is gone."""
    if len(stores) != 1 or [source.size for source in sources] != [output.size]:
        return False
    whole = program.whole(sources[0])
    return stores == [(output.size, Store(output, program.nodes.iota(output.size), 0, whole))]


def _needed(
    program: Program, results: Sequence[Buffer], plain: _Evaluator, keep_rules: bool
) -> tuple[dict[Stage, list[Buffer]], dict[Sum, list[tuple[int, Store]]], frozenset[Node]]:
    """What each stage that must run reads, last first; the stores of each sum; the strict nodes."""
    needed = set(results)
    stores: dict[Sum, list[tuple[int, Store]]] = {}
    reads: dict[Stage, list[Buffer]] = {}
    for stage in reversed(program.stages):
        if isinstance(stage, Call):
            if stage.has_effects or needed.intersection(stage.outputs):
                reads[stage] = [buffer for buffer in stage.inputs if not buffer.linear]
        elif stage.output in needed:
            stores[stage] = [
                (term.lanes, Store(stage.output, plain(term.index), term.offset, plain(term.value)))
                for term in stage.terms
            ]
            sources = _kernel([stage], stores).inputs
            if not keep_rules and _is_copy(program, stage.output, stores[stage], sources):
                stage = Call(lambda source: [source], sources, [stage.output])
            reads[stage] = sources
        needed.update(reads.get(stage, ()))
    marked = strict.find(program, {s: [store for _, store in own] for s, own in stores.items()})
    return reads, stores, marked


def schedule(program: Program, results: Sequence[Buffer], keep_rules: bool) -> list[Step]:
    """With `keep_rules`, the steps are those that JAX can differentiate; see `ir.nodes`."""
    plain = _Evaluator(program.nodes, keep_rules)
    reads, stores, marked = _needed(program, results, plain, keep_rules)
    if stored := plain.with_copies(marked):
        plain = _Evaluator(program.nodes, keep_rules, stored)
        reads, stores, marked = _needed(program, results, plain, keep_rules)
    level: dict[Buffer, int] = {}
    levels: dict[int, list[Stage]] = {}
    last_effect = 0
    for stage in reversed(reads):
        own = 1 + max((level.get(buffer, 0) for buffer in reads[stage]), default=0)
        if isinstance(stage, Call) and stage.has_effects:
            own = last_effect = max(own, last_effect)
        level.update(
            dict.fromkeys(stage.outputs if isinstance(stage, Call) else [stage.output], own)
        )
        levels.setdefault(own, []).append(stage)
    steps: list[Step] = []
    for own in sorted(levels):
        sums = [stage for stage in levels[own] if isinstance(stage, Sum)]
        fused = [stage for stage in sums if stage.terms and not stage.apart]
        batches = [fused, *([stage] for stage in sums if stage not in fused)]
        for kernel in (_kernel(batch, stores) for batch in batches if batch):
            kernel.strict = marked.intersection(n for loop in kernel.loops for n in loop.nodes)
            if not keep_rules:
                kernel = _with_scales_moved(program.nodes, rims.set_apart(program.nodes, kernel))
            steps.append(kernel)
        steps += [stage for stage in levels[own] if isinstance(stage, Call)]
    verify.after("schedule", steps)
    return steps


def flops(step: Step) -> int:
    if isinstance(step, Call):
        return step.flops
    return sum(
        max(node.lanes, 1)
        for loop in step.loops
        for node in loop.nodes
        if node.dtype.kind == "f" and node.op not in LEAVES and node.op != "convert"
    )


def peak_bytes(steps: Sequence[Step], results: Sequence[Buffer]) -> int:
    """The most that the steps hold at once, with their tables and without the operands."""
    size = lambda buffer: buffer.size * buffer.dtype.itemsize
    last = {buffer: step for step in steps for buffer in step.inputs}
    for buffer in results:
        last.pop(buffer, None)
    alive: dict[Buffer, int] = {}
    held = peak = 0
    for step in steps:
        freed = [alive.pop(b) for b in step.inputs if last.get(b) is step and b in alive]
        alive.update((buffer, size(buffer)) for buffer in step.outputs)
        made = sum(map(size, step.outputs))
        # XLA can write a result over an operand of its size, and a kernel completes its bases.
        is_call = isinstance(step, Call)
        reused = made * (made in freed) if is_call else sum(map(size, step.bases))  # type: ignore[union-attr]
        peak = max(peak, held + made - reused + getattr(step, "scratch", 0))
        held += made - sum(freed)
    loops = [loop for step in steps if isinstance(step, Kernel) for loop in step.loops]
    tables = {node for loop in loops for node in loop.nodes if node.op == "table"}
    return peak + 2 * sum(node.data.nbytes for node in tables)
