"""The source of each kernel, lowered to LLVM assembly that runs without Numba."""

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source import allocate, attention, dispatch, linear, narrow, norm, pack, quantize
from launcher.model.kernels.cpu.source.numba_internals import lower
from launcher.model.kernels.cpu.source.primitives import Kernel


def _kernels() -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {
        signatures.NORMALIZE.name: norm.normalize,
        signatures.allocate(signatures.FLOAT_CACHE).name: allocate.allocate,
    }
    for storage in signatures.CACHE_STORAGES:
        kernels[signatures.attend(storage).name] = attention.attention_kernel(storage)
    for product in signatures.PRODUCTS:
        signature = signatures.linear(product)
        kernels[signature.name] = linear.linear_kernel(product)
        if signature.prologue:
            kernels[signature.prologue] = narrow.narrow_kernel(product)
    for storage in signatures.FLOAT_STORAGES:
        kernels[signatures.pack(storage).name] = pack.pack_kernel(storage)
    for source, result in signatures.ROUNDINGS:
        kernels[signatures.quantize(source, result).name] = quantize.quantize_kernel(source, result)
    return kernels


def lower_unit(unit: str) -> dict[str, tuple[str, str]]:
    """The assembly and symbol of each function of a unit, which is one kernel or `dispatch`."""
    if unit == "dispatch":
        return {entry.__name__: lower(entry) for entry in (dispatch.ffi_handler, dispatch.run, dispatch.work)}
    return {unit: lower(_kernels()[unit])}
