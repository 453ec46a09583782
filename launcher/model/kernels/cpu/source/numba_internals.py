"""Every use of what Numba does not document: code without its runtime, and its helpers for writing LLVM."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from launcher.util.versions import require_tested

require_tested("numba", numba.__version__)

from numba.core import cgutils  # noqa: E402 - another version may have moved it

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
Emit = Callable[[ir.IRBuilder, Any], Any]

for_range = cgutils.for_range
stack_variable = cgutils.alloca_once
pack_array = cgutils.pack_array


def native(*fastmath: str) -> Decorator:
    """Compiles a function that never raises or allocates, so its machine code needs no Python or Numba."""
    decorator: Decorator = numba.njit(
        error_model="numpy", fastmath=set(fastmath), no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
    )
    return decorator


def primitive(signature: Any, emit: Emit) -> Any:
    """A function whose body is the LLVM instructions that `emit(builder, arguments)` writes."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Any:
        return emit(builder, cgutils.unpack_tuple(builder, arguments[0], len(signature.args)))

    def resolve(_typing_context: Any, *arguments: Any) -> Any:
        return signature.return_type(types.StarArgTuple.from_types(signature.args)), generate

    return intrinsic(resolve)


def declare(builder: ir.IRBuilder, name: str, result: ir.Type, *parameters: ir.Type) -> ir.Function:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)


def named_tuple_type(tuple_class: Any) -> Any:
    """Numba's type for a named tuple of 64-bit integers."""
    return types.NamedUniTuple(types.int64, len(tuple_class._fields), tuple_class)


def lower(function: Callable[..., int]) -> tuple[str, str]:
    """The LLVM assembly of a function of 64-bit integers, and its symbol there."""
    parameters = [types.int64] * len(inspect.signature(function).parameters)
    compiled = numba.cfunc(types.int64(*parameters), error_model="numpy", _nrt=False)(function)
    return compiled.inspect_llvm(), compiled.native_name
