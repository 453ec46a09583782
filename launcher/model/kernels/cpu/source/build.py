"""Compiles the kernels to object code that loads without Numba."""

import inspect
from collections.abc import Callable

import numba
from llvmlite import binding

from launcher.model.kernels.cpu.control_block import ROUNDINGS
from launcher.model.kernels.cpu.source import attention, dispatch, linear, norm, pack, quantize, zeros
from launcher.storage import STORAGES

_KERNELS: dict[str, Callable[..., int]] = {
    "attend": attention.attend,
    "pack": pack.pack,
    "normalize": norm.normalize,
    "zeros": zeros.zeros,
    "narrow": quantize.narrow,
    **{f"linear_{name}": linear.linear_kernel(storage) for name, storage in STORAGES.items()},
    **{name: quantize.quantize_kernel(*storages) for name, storages in ROUNDINGS.items()},
}
_DISPATCH: dict[str, Callable[..., int]] = {"handle": dispatch.handle, "run": dispatch.run, "work": dispatch.work}


def build_module(unit: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """A unit is one kernel, or `dispatch`."""
    module = binding.parse_assembly("")
    for name, function in (_DISPATCH if unit == "dispatch" else {unit: _KERNELS[unit]}).items():
        signature = numba.int64(*[numba.int64] * len(inspect.signature(function).parameters))
        compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
        part = binding.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = f"launch_{name}"
        module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("launch_"):
            symbol.linkage = "internal"
    # With its helpers private, LLVM sees that none can fail and drops the wrappers' calls into Python.
    passes = binding.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module
