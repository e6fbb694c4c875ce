"""Puts nodes into buffers, so that later stages load them and do not compute them again."""

from collections import Counter
from collections.abc import Mapping, Sequence

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX, LEAVES, Buffer, Node, reachable
from simjac._engine.ir.program import Call, Program, Term


def _operands(node: Node) -> Sequence[Node]:
    """Without the spare copy that only a further derivative reads."""
    return node.args[:1] if node.op == "ruled" else node.args


class Stores:
    """`loads` has the load that now stands for each node that was too heavy to inline."""

    def __init__(self, program: Program) -> None:
        self._program, self._nodes = program, program.nodes
        self.loads: dict[Node, Node] = {}
        self._short: dict[Node, Node] = {}  # what `shortened` has found since the last such load
        self._stored: dict[tuple[Node, ...], Node] = {}
        self._depths: dict[Node | Buffer, int] = {}
        self._measured = 0  # stages
        self._has_chain = False  # once one is found, each further step is cut
        # For each node, the last depth at which a stage computed it, and at how many depths.
        self._last: dict[Node, int] = {}
        self._repeats: Counter[Node] = Counter()

    def of(self, nodes: tuple[Node, ...]) -> Node:
        """A load of all the lanes of `nodes`, one after another."""
        if nodes not in self._stored:
            terms, size = [], 0
            for node in nodes:
                lanes = max(node.lanes, 1)
                terms.append(Term(self._nodes.iota(lanes), size, node, lanes))
                size += lanes
            buffer = self._program.add_sum(size, nodes[0].dtype, terms, -0.0)
            self._stored[nodes] = self._program.whole(buffer)
        return self._stored[nodes]

    def replace(self, node: Node, short: Node, copies: Mapping[Node, Node]) -> Node:
        """Stores a node in its `shortened` form. Its copies, by their lanes, become loads too."""
        load = self.loads[node] = self.loads[short] = self.of(tuple(self.for_a_stage([short])))
        for lane, copy in copies.items():
            if self._is_computed(copy):
                self.loads[copy] = self._nodes.remap(load, lane)
        self._short.clear()
        return load

    def shortened(self, roots: Sequence[Node]) -> list[Node]:
        """The same values, from the loads of what has been stored since they were made.

        Otherwise each step of u + f(u) would hold all the steps before it.
        """
        new, loads = self._short, self.loads
        below = lambda node: () if node in loads or node in new else node.args
        for node in reachable(roots, below) if loads else ():
            if node not in new:
                args = node.args if node in loads else tuple(new[arg] for arg in node.args)
                short = node if args == node.args else self._nodes.rebuild(node, args)
                new[node] = loads.get(short, short)
        return [new.get(root, root) for root in roots]

    def for_a_stage(self, roots: Sequence[Node]) -> list[Node]:
        """As `shortened`, after cutting a chain that each of several stages has made longer.

        A loop with a long sum in each step makes one, and would take quadratic time.
        """
        depth = self._depth(roots)
        is_new = lambda node: self._last.get(node, -1) < depth and self._is_computed(node)
        found = reachable(filter(is_new, roots), lambda node: filter(is_new, _operands(node)))
        self._last.update(dict.fromkeys(found, depth))
        self._repeats.update(found)
        ages = len({self._repeats[node] for node in found})
        if ages > (1 if self._has_chain else tuning.MAX_CHAINED_STAGES):
            self._has_chain = True
            self._cut(roots)
        return self._narrowed(self.shortened(roots))

    def _narrowed(self, roots: list[Node]) -> list[Node]:
        """Stores the scalars that many lanes read, if they are fewer than the inputs under them.

        Otherwise every lane would take its derivatives on to all those inputs.
        """
        is_wide = lambda node: node.active and node.lanes >= tuning.MANY_ROWS
        wide = reachable(filter(is_wide, roots), lambda node: filter(is_wide, _operands(node)))
        read = [arg for node in wide for arg in _operands(node) if arg.active and not arg.lanes]
        ends = list(dict.fromkeys(read))
        if any(node.linear for node in ends):
            return roots
        inputs = sum(node.op == "load" and node.active for node in reachable(ends, _operands))
        if inputs < max(tuning.NARROWING * len(ends), tuning.LEAST_NARROWED):
            return roots
        self._store([node for node in ends if node.op not in LEAVES])
        return self.shortened(roots)

    def _is_computed(self, node: Node) -> bool:
        return node.op not in LEAVES and node not in self.loads

    def _cut(self, roots: Sequence[Node]) -> None:
        """Stores the last values that an earlier stage has computed too."""
        is_end = lambda n: self._repeats[n] > 1 and n.dtype.kind == "f" and not n.linear
        below = lambda n: _operands(n) if self._is_computed(n) and not is_end(n) else ()
        self._store([n for n in reachable(roots, below) if self._is_computed(n) and is_end(n)])

    def _store(self, ends: Sequence[Node]) -> None:
        alike: dict[object, list[tuple[Node, Node]]] = {}
        for node, short in zip(ends, self.shortened(ends)):
            alike.setdefault((node.lanes, node.dtype, node.active), []).append((node, short))
        for pairs in alike.values():
            whole = self.of(tuple(short for _, short in pairs))
            lanes = pairs[0][0].lanes
            index = self._nodes.iota(lanes) if lanes else self._nodes.const(0, INDEX)
            for k, (node, _) in enumerate(pairs if whole.op == "load" else ()):
                self.loads[node] = self._nodes.load(whole.data[0], index, k * max(lanes, 1))
                self._short.clear()

    def _depth(self, roots: Sequence[Node]) -> int:
        """How many stages must run, one after another, before these."""
        stages, self._measured = self._program.stages[self._measured :], len(self._program.stages)
        for stage in stages:
            if isinstance(stage, Call):
                depth = max((self._depths.get(buffer, 0) for buffer in stage.inputs), default=0)
                self._depths.update(dict.fromkeys(stage.outputs, depth + 1))
            else:
                self._depths[stage.output] = self._of_nodes([t.value for t in stage.terms]) + 1
        return self._of_nodes(roots)

    def _of_nodes(self, roots: Sequence[Node]) -> int:
        depths = self._depths
        for node in reachable(roots, lambda n: () if n in depths else _operands(n)):
            if node not in depths:
                own = depths.get(node.data[0], 0) if node.op == "load" else 0
                depths[node] = max([own, *(depths[arg] for arg in _operands(node))])
        return max((depths[root] for root in roots), default=0)
