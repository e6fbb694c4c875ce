"""Writes the code that reads an FFI call frame of XLA's, and calls XLA back."""

from simjac._engine.backends.llvm import abi
from simjac._engine.backends.llvm.ir import Value


def field(pointer: Value, struct: str, name: str) -> Value:
    return pointer.at(abi.FIELDS[struct][name])


def _data(buffers: Value, slot: Value | int) -> Value:
    return field(buffers.load("ptr").at(slot, "ptr").load("ptr"), "Buffer", "data").load("ptr")


def operand_from_last(frame: Value, count: int) -> Value:
    size = field(field(frame, "CallFrame", "args"), "Args", "size").load("i64")
    return operand(frame, size - count)


def operand(frame: Value, slot: Value | int) -> Value:
    return _data(field(field(frame, "CallFrame", "args"), "Args", "args"), slot)


def result(frame: Value, slot: Value | int) -> Value:
    return _data(field(field(frame, "CallFrame", "rets"), "Rets", "rets"), slot)


def _set_struct(pointer: Value, struct: str, **fields: Value) -> None:
    code = pointer.code
    size, null = code.constant(abi.SIZES[struct], "i64"), code.constant(0, "ptr")
    for name, value in {"struct_size": size, "extension_start": null, **fields}.items():
        field(pointer, struct, name).store(value)


def xla(frame: Value, name: str, **fields: Value) -> str:
    """The text that calls a function of XLA's."""
    arguments = frame.code.allocate("i8", abi.SIZES[f"{name}_Args"])
    _set_struct(arguments, f"{name}_Args", **fields)
    api = field(frame, "CallFrame", "api").load("ptr")
    return f"{field(api, 'Api', f'XLA_FFI_{name}').load('ptr').name}({arguments})"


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
