"""Writes the code that reads an FFI call frame of XLA's, and calls XLA back."""

from simjac._engine.backends.llvm import abi
from simjac._engine.backends.llvm.ir import Value


def field(pointer: Value, struct: str, name: str) -> Value:
    return pointer.at(abi.FIELDS[struct][name])


def data_field(frame: Value, kind: str, slot: Value | int) -> Value:
    """Where the address of a buffer is kept. `kind` is "args" or "rets"."""
    buffers = field(field(frame, "CallFrame", kind), kind.capitalize(), kind)
    return field(buffers.load("ptr").at(slot, "ptr").load("ptr"), "Buffer", "data")


def operand_from_last(frame: Value, count: int) -> Value:
    size = field(field(frame, "CallFrame", "args"), "Args", "size").load("i64")
    return operand(frame, size - count)


def operand(frame: Value, slot: Value | int) -> Value:
    return data_field(frame, "args", slot).load("ptr")


def result(frame: Value, slot: Value | int) -> Value:
    return data_field(frame, "rets", slot).load("ptr")


def _set_struct(pointer: Value, struct: str, **fields: Value) -> None:
    code = pointer.code
    size, null = code.constant(abi.SIZES[struct], "i64"), code.constant(0, "ptr")
    for name, value in {"struct_size": size, "extension_start": null, **fields}.items():
        field(pointer, struct, name).store(value)


def arguments(frame: Value, name: str, **fields: Value) -> Value:
    """The struct that a function of XLA's takes."""
    pointer = frame.code.allocate("i8", abi.SIZES[f"{name}_Args"])
    _set_struct(pointer, f"{name}_Args", **fields)
    return pointer


def function(frame: Value, name: str) -> str:
    api = field(frame, "CallFrame", "api").load("ptr")
    return field(api, "Api", f"XLA_FFI_{name}").load("ptr").name


def xla(frame: Value, name: str, **fields: Value) -> str:
    """The text that calls a function of XLA's."""
    given = arguments(frame, name, **fields)
    return f"{function(frame, name)}({given})"


def answer_query(frame: Value) -> Value:
    """Returns whether XLA was only asking for the version of its API that the handler uses."""
    code = frame.code
    extension = field(frame, "CallFrame", "extension_start").load("ptr")
    asks = code.allocate("i32", 1)
    asks.store(code.constant(0, "i32"))
    with code.when(extension.compare("ne", 0)):
        asks.store(field(extension, "Metadata_Extension", "extension_base.type").load("i32"))
    is_query = asks.load("i32").compare("eq", abi.METADATA_EXTENSION)
    with code.when(is_query):
        metadata = field(extension, "Metadata_Extension", "metadata").load("ptr")
        _set_struct(
            field(metadata, "Metadata", "api_version"),
            "Api_Version",
            major_version=code.constant(abi.MAJOR, "i32"),
            minor_version=code.constant(abi.MINOR, "i32"),
        )
        field(metadata, "Metadata", "traits").store(code.constant(0, "i32"))
    return is_query
