"""The thresholds that choose between plans. Each changes the speed, and none an answer.

They were set on `benchmarks/`. Those that describe a processor lie with its back end.
"""

import math
from typing import Any, NamedTuple

# Which operations are written out in lanes

MAX_UNROLLED_STEPS = 16  # of an unrolled scan or cumulative operation
CUMULATIVE_BLOCK = 4  # of a longer one
MAX_TRIANGLE = 2048  # the longest cumulative sum that is written out for its pattern
MAX_COPIED_LOOPS, MAX_COPIED_DECOMPOSITIONS = 2, 4  # those steps, if each holds a large one
MAX_UNROLLED_EQUATIONS, MAX_UNROLLED_NEST = 2000, 12_000  # of one loop, and with those inside it
MAX_EQUATIONS_IN_A_LANE, MAX_LANE_SIDE = 8000, 512  # of a batch of scans, and the operands of one
MAX_MAPPED_SIZE = 2**24  # elements of one array
MAX_UNLOOPED_SIZE = 2**21  # likewise, where a loop with a carry is mapped, beside small operands
MAX_DRAWN = 2**23  # random numbers that are drawn before a loop
MAX_TOUCHES = 64  # for each entry of an array, by the reads or writes that are taken out of a loop
MAX_LEVELS = 32  # groups of steps in a loop that works in place
MAX_RECENT_SHARE = 0.25  # of its array, that such a loop may carry in place of it
MAX_STENCIL = 128  # products that one entry of a convolution may sum
MAX_GROUPED_PRODUCTS = 2**22  # in all, of one with many small filters
MAX_IDLE_SHARE = 0.25  # of a `cond` that runs every branch: unfused work, over its longest branch
MAX_MOVING_FILTER = 16  # entries, in a Hessian by them
MAX_DENSITY = 0.2  # of a constant matrix that is treated as sparse
# Of an edge that drops the entries which never move: the fewest lanes, and the most that are left.
LEAST_THIN_EDGE, THIN_SHARE = 4096, 1 / 16
LEAST_THINNED = 1024  # lanes of a sum, from which those that a constant rules out are set aside
MAX_SPREAD_PRODUCT = 2**24  # multiplications in a matrix product that has a lane for each
MAX_FAN_IN = 0.25  # the share of all inputs that one entry of such a product may read
MAX_MOMENTS = 4  # rows and columns of a product that is written out however long its sums
MAX_UNKNOWNS = 12  # of a system that is solved in a lane
MAX_NARROW_UNKNOWNS = 3  # of one that needs no wider budget than other code
# Below these many systems the time to compile is not won back: for a matrix, and for a vector.
MIN_SOLVED_BATCH = {True: 16, False: 64}
# The least for a solve to become a series: entries of its matrices, and columns of the result.
LEAST_EXPANDED, EXPANDED_COLUMNS = 32 * 32, 8
EXPANDED_PAIR = 32  # what a pair of moving entries costs such a series, in multiplications
MANY_SOLVES = 4  # single systems in one function, which as calls would cut it into many stages
SHORT = 16  # the longest axis that is unrolled by choice
MAX_POSITIONS = 100  # nodes that one operation may make
TINY_ARRAY, TINY_ARRAY_POSITIONS = 8, 16  # so small an array gains little from unrolling
MAX_SELECTED = 4  # expressions along a long axis that are joined by selects, and not stored
MAX_UNROLLED_TOTAL = 200  # nodes in a sum to a scalar, where a loop loses no fusion
WORTH_STORING = 10  # operations, below which recomputing beats a load
MANY_READS = 4  # of each lane, past which `Budget.recomputed` applies
MAX_CHAINED_STAGES = 4  # that may each compute again all the steps before them
NARROWING, LEAST_NARROWED = 1.5, 12  # inputs for each scalar that a loop reads of them, and in all
MAX_WHOLE_POWER = 16
MANY_ROWS = 256  # of a product, from which a long sum is worth the time to compile it
WIDE_LAYER = 128  # weights
MAX_WRITTEN_OUT_KERNEL = 1500  # nodes
MAX_BATCH_GUESSES = 16
MIN_BLOCKS, MAX_BLOCK_SIDE = 16, 32

# Elimination

# A loop this short never repays the compilation of a broad graph.
FEW_LANES, FEW_LANES_WEIGHT = 32, 6
MAX_SWEPT_TABLES = 2**27  # entries in the constants of a loop with a lane for each direction
FULL_SHARE, LONG_GRAPH = 0.8, 12_000  # of the products of all directions, and in all
MAX_AFFINE_TERMS = 16
SEARCH_WORK = 5_000_000  # edge products tried in one search; a count, so that searches repeat
SEARCH_STEPS_PER_VERTEX = 60
MAX_TRIED = 3000  # vertices in a loop of few lanes, past which comparing orders never repays
MAX_LEAST_FILL_VERTICES = 3000  # past which scoring takes longer than it saves

# Products and assembly

MAX_BLOCK_PRODUCT = 512  # multiplications in one lane
MAX_MASKED_DEPTH = 8  # of a product that keeps masks, and so is no matrix multiplication
MATMUL_SPEEDUP = 32  # roughly, over a gather and a scatter, for each multiplication
MAX_UNROLLED_CORE = 32
# Forming an operator's blocks leads to a sparse product, which costs more than a few applications.
SPARE_APPLICATIONS = 4
LEAST_COLUMNS = 16  # that a loop of JAX's products takes at a time
FACTORISED_COLUMNS = 64  # likewise, if each chunk must run a loop of factorisations again
FULL_STEP_NS = 15_000  # of a scan, and half as much again for each operation that is not fused
MIN_MIRRORED_ENTRIES = 20_000  # saved, to be worth a second loop
FILL_RATIO = 4  # pairs joined for each entry, from which an operation is said to fill in
MAX_REPEATS = 4  # traced entries for each place in the matrix, past which it is summed densely
FEW_SHARED_BLOCKS = 1 / 8  # if no more are shared, the rest go straight to the result
FAR_FROM_DIAGONAL = 1 / 8  # of the matrix: where most blocks lie if a mesh is numbered at random
RIM_SHARE, LEAST_RIM_STORES = 1 / 8, 8  # of the lanes, in which a store is rare; and of such stores
# Costs count additions of a short vector to memory.
SHORT_VECTOR = 4
BLOCK_COPY_COST = 1.5
KERNEL_COST = 20_000

# A value that a later kernel loads, and does not compute again: the cycles for a vector of them.
RESIDUAL_CYCLES, MOST_RESIDUAL_BYTES = 8, 2**25

# Sweeps of coloured columns, and when they replace elimination. Times are in nanoseconds.

# Of an entry, and of a row that is read or written; if native or not.
SWEEP_TIMES = {True: (0.07, 0.25), False: (2.0, 0.5)}
TABLE_BYTE_TIME, DENSE_ENTRY_TIME, FLOP_TIME = 0.025, 1.0, 0.02
KERNEL_FLOP_TIME, EQUATION_TIME = 0.1, 500
# Past so many stages, each product is also charged a thousandth of the time to compile it.
MANY_STAGES, COMPILING_TIME = 80, 30_000
TURNED_ENTRY_TIME = 1.5  # to take an entry of a sweep into JAX's layout, or out of it
FUSED_ENTRY_TIME = 0.4  # of one equation in a loop's body
COPIED_SHARE = 1 / 16  # of an array that a loop updates, since XLA must sometimes copy it
WHILE_STEPS = 50  # assumed of a loop whose length is not known
WORK_PER_KEPT_ENTRY = 8
SWEEP_MARGIN = 1.2
# Elimination is not questioned below these. Its tables may be a few times those of the result.
LEAST_ELIMINATION_NS, LEAST_TABLE_BYTES, TABLES_PER_ENTRY = 300_000, 2**28, 4
# Nor is a plan that takes less replaced by JAX's own products, which must be compiled as well.
LEAST_REPLACED_NS, LEAST_FUSED_SHARE = 45_000, 1 / 16
REPEATED_LOOP = {"jacobian": 1.4, "hessian": 2}  # what a plan pays for running a loop again
SAMPLED_COLUMNS = 32
CHUNK_BYTES, CHUNK_COLUMNS = 2**17, (32, 256)  # of one vertex; the fewest and most at a time
CACHED_ENTRIES, CACHED_TOTAL = 2**17, 2**20  # in JAX's own products: of one array, and of all
# Of all that the products with a whole function hold: in a chunk, and if they are taken at once.
# From 32 MiB, each call pays for fresh pages.
CACHED_BYTES, UNCHUNKED_BYTES = 6e6, 2**24
CONVOLVED_COLUMNS = 64  # in a chunk of those, through a convolution
IN_PLACE_SHARE = 1 / 16  # of a dense result, up to which XLA adds sparse entries to it one by one
MAX_LAYER_COPIES = 6  # vectors that one matrix acts on, for it to be a block of the edge for each
# The result's shorter side: its least ratio to a narrow vertex, and a layer's greatest ratio to it.
NARROW_RATIO, LAYER_SPAN = 16, 2
MAX_UNROLLED_ROW = 9  # entries of a sparse row, up to which its product with a block is no scatter
LEAST_EXAMPLES = 8  # rows that must share each backward pass, for their examples to be kept apart
MAX_PARTS = 16  # rows that read one of those examples, as through a stencil
TURNED_COLUMNS = 8  # with more, the transposes round each operation miss the cache
# A cluster of columns: the bytes of one of its rows, and the time that a matrix entry takes for it.
CLUSTER_BYTES, CLUSTER_ENTRY_TIME = 128, 1.6
LEAST_CLUSTERED_NS = 5e6  # of a coloured sweep, to be worth planning clusters
SAMPLED_ROWS, MOST_WORKERS = 64, 64
# With fewer entries in a scan's body, or fewer columns, XLA's own loop is quicker.
MIN_SWEPT_BODY, MIN_SWEPT_COLUMNS = 128, 8
MAX_SWEPT_LAYER = 64 * 64  # entries of a matrix, past which XLA's product is quicker
THINNED_DENSITY = 0.6  # below which a sparse result lists only some entries of a dense block
UNCOLOURED_DENSITY = 0.75  # from which colouring saves too little
# Work on a pattern counts the entries read. It may take about as long as one uncoloured sweep.
LEAST_PATTERN_WORK, PATTERN_WORK_PER_NS = 3e8, 0.2
SELECTOR_WORK, UNION_WORK = 10, 100_000
MAX_SMALL_BRANCHES = 40  # equations of a `cond` on a few numbers, for its pattern to be sought
MAX_BLOCKED_STEP = 2000  # entries in the pattern of a step that is taken many at a time

# Scans that run as native recurrences

LEAST_RECURRENCE_NS = 200_000  # of the whole in XLA's loop, to be worth compiling
MAX_RECURRENT_STEP_NS, MAX_RECURRENT_EQUATIONS = 1_000_000, 3000
LEAST_RECURRENT_STEPS = 32
MAX_SCALAR_STEP = 5000  # nodes in a step that is written out entry by entry
# A scan's history is computed again if it has so many entries, and so many for each one carried.
LEAST_FORGOTTEN_ENTRIES, FORGOTTEN_RATIO = 2**21, 64
ASSUMED_CHUNKS = 4  # the steps of a `while` round a scan, as of a sweep

# Batches of a derivative

# Below these a loop over the batch spends more on its calls than in them.
MIN_LOOPED_FLOPS, MAX_LOOPED_TINY_BATCH = 2000, 64
MAX_WIDENED_FLOPS = 2**28  # of a batch that is planned whole, which takes time in proportion

# How much is fused


class Budget(NamedTuple):
    """How large the graph of one loop may grow, for the sake of fewer loops."""

    inlined: int  # operations in a differentiable expression that its users recompute
    function: int = 0  # what an elementary function of many lanes adds to those
    positions: int = MAX_POSITIONS
    recomputed: int = WORTH_STORING  # operations in any other that is read many times over
    summed: int = 3000  # nodes in a sum that is written out
    product: int = 72  # entries in the smaller factor of a matrix product that is scalarised
    hidden: int = SHORT  # the widest layer that is written out between two narrow ones
    weighted: int = 0  # entries in a moving matrix whose product with a vector is a sum of lanes
    shifts: float = math.inf  # places at which one value too heavy to inline may read another
    weights: float = math.inf  # inputs that all rows of a wide, written-out layer may share
    filter: float = math.inf  # entries in the filters of a convolution that is written out
    layers: bool = True  # whether a wide layer may be written out
    # Edge products in all graphs, past which they would compile for too long.
    breadth: float = 30_000
    edge_products: float = math.inf  # in all lanes, past which another plan is known to be quicker
    batched_loops: bool = True  # whether a short scan is unrolled that is sparse without it
    solved_batch: float = math.inf  # the fewest small linear systems that are written out
    shared: int = 4  # the longest axis that is always unrolled where its elements share a producer
    spreads: bool = False  # whether a product of two matrices may have a lane for each term
    columns: int = 0  # of the result, if it is a matrix
    few_lanes_weight: int = FEW_LANES_WEIGHT
    depth: float = math.inf  # the most earlier steps whose writes a loop carries, unless sparse
    is_sparse: bool = False  # whether the result is, so that it matters what a call hides
    keeps_hasty: bool = False  # whether a twofold call stays whole, which hides its sparsity
    wide_nodes: int = 40_000  # in a function whose small matrices are written out
    swept: int = 0  # edges in all the graphs that are swept, being too broad to eliminate
    # XLA rounds an elementary function by the length of its loop, so a strict one must be stored.
    copies_functions: bool = False
    is_native: bool = True  # whether sweeps have kernels of their own, as on a CPU


# A value that is stored, or made by an opaque call, costs a gradient only a vector of adjoints.
# It costs a matrix a sparse product.
VECTOR = Budget(12, function=12, filter=MAX_STENCIL, keeps_hasty=True)
BUDGETS = {
    **dict.fromkeys(("value", "jvp", "grad"), VECTOR),
    "jacobian": Budget(inlined=1500, product=1536, weighted=2**23, shifts=8, spreads=True),
    "hessian": Budget(500, product=1536, weighted=2**23, shifts=8, spreads=True, weights=100),
}
# Forward mode updates an array in place, which is quicker than shifting many writes along.
BUDGETS["jacobian"] = BUDGETS["jacobian"]._replace(depth=8)
MAX_HIDDEN, MAX_SWEPT = 64, 60_000  # for a matrix on the native back end
# What changes once a small matrix has been written out entry by entry, so that it stays so.
WIDE: dict[str, Any] = dict(positions=4 * MAX_UNKNOWNS**2, product=1536, shared=MAX_UNKNOWNS)
MAX_BREADTH_ON_XLA = 3_500  # since XLA copies an expression into each of its users
# For a function that is too broad to fuse.
FINE = Budget(40, positions=4, summed=100, product=1536, breadth=math.inf, batched_loops=False)
FINE = FINE._replace(weighted=2**23, layers=False)
# What changes in that for a spare plan, which writes out no layer.
SPARE: dict[str, Any] = dict(weighted=0, product=0, filter=0)
# `FINE` is also weighed against a fused plan which copies expressions of so many operations, and so
# takes so many times as long for the function alone. Its derivative takes at least the last.
LONG_COPY, MOST_REPEATED, DERIVATIVE_RATIO = 100, 1.5, 3
# Or whose lanes have blocks so wide, of inputs so often read, with so many entries in all.
WIDE_LANE, WIDE_READS, WIDE_ENTRIES = 32, 8, 2**22
EDGE_PRODUCT_TIME = 2 * KERNEL_FLOP_TIME
NODE_TIME, STEP_TIME = 10, 3000  # nanoseconds a call, with a little of the time to compile
# So many nodes take ten seconds to compile, which only many lanes repay, if `FINE` has far fewer.
LONG_CODE, MANY_LANES, SHORTER_CODE = 10_000, 512, 3
# Where it has more stages than this, one long kernel compiles sooner, however few its lanes.
MAX_FINE_STAGES = 60
LONG: dict[str, Any] = dict(few_lanes_weight=1, solved_batch=1, breadth=MAX_SWEPT)
# That kernel may grow by so much for each stage that it saves.
LONG_FOR_A_STAGE = dict(breadth=400, swept=400, wide_nodes=100)
# For the values of a step in a recurrence, where one more kernel costs little, and a call all.
STEP = Budget(12, recomputed=1, product=1536, solved_batch=1)
# For the body of a loop, whose edges are swept.
BODY = Budget(inlined=100, summed=100, breadth=math.inf, batched_loops=False)
