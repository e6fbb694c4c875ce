"""What the back ends that compile with LLVM share.

ir               a small writer of LLVM source
ops, functions   arithmetic, and the elementary functions
order, memory    the order of a loop's nodes, and how values and tables are stored
host             compile for this processor
abi, frames      the layouts of XLA's FFI, and the code that reads them
signature        the arrays of a call, checked before compiled code is given them
"""
