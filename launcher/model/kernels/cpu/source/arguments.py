"""Reads a job by the names of its signature."""

from collections import namedtuple
from typing import Any

from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu.signatures import FIRST_BUFFER_WORD, FIRST_SIZE, MOST_JOB_WORDS, SIZES_WORD, Signature
from launcher.model.kernels.cpu.source.numba_internals import named_tuple_type, pack_array, primitive
from launcher.model.kernels.cpu.source.primitives import I32, I64


def job_reader(signature: Signature) -> Any:
    """A function from a job to a named tuple of the signature's sizes and of its buffers' addresses."""
    assert FIRST_BUFFER_WORD + len(signature.buffers) <= MOST_JOB_WORDS
    arguments = namedtuple(signature.name, [*signature.sizes, *signature.buffers])  # type: ignore[misc]

    def emit(b: ir.IRBuilder, args: Any) -> ir.Value:
        def element(address: ir.Value, kind: ir.Type, index: int) -> ir.Value:
            return b.load(b.gep(b.inttoptr(address, kind.as_pointer()), [I64(index)]))

        (job,) = args
        header = element(job, I64, SIZES_WORD)
        sizes = [b.sext(element(header, I32, FIRST_SIZE + index), I64) for index in range(len(signature.sizes))]
        addresses = [element(job, I64, FIRST_BUFFER_WORD + index) for index in range(len(signature.buffers))]
        return pack_array(b, sizes + addresses)

    return primitive(named_tuple_type(arguments)(types.int64), emit)
