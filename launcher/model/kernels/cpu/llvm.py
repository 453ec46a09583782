"""Every use of llvmlite's bindings to LLVM, which change with its releases."""

from collections.abc import Mapping

import llvmlite
from llvmlite import binding

from launcher.util.versions import require_tested

VERSION: str = llvmlite.__version__
require_tested("llvmlite", VERSION)

TRIPLE: str = binding.get_process_triple()
HOST_CPU_NAME: str = binding.get_host_cpu_name()
HOST_CPU_FEATURES: str = binding.get_host_cpu_features().flatten()
_EXPORTED = "launch_"  # the prefix of the symbols that other code may see


class Compiler:
    """Turns LLVM assembly into code for one processor."""

    def __init__(self, cpu_name: str, cpu_features: str) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
        target = binding.Target.from_triple(TRIPLE)
        self.machine = target.create_target_machine(cpu=cpu_name, features=cpu_features, opt=3, jit=True)

    def object_code(self, functions: Mapping[str, tuple[str, str]]) -> bytes:
        """An object file. `functions` gives, for each name to export, its assembly and its symbol there."""
        code: bytes = self.machine.emit_object(self._linked(functions))
        return code

    def assembly(self, functions: Mapping[str, tuple[str, str]]) -> str:
        """The processor's own assembly for what `object_code` makes."""
        text: str = self.machine.emit_assembly(self._linked(functions))
        return text

    def _linked(self, functions: Mapping[str, tuple[str, str]]) -> binding.ModuleRef:
        module = binding.parse_assembly("")
        for name, (assembly, symbol) in functions.items():
            part = binding.parse_assembly(assembly)
            part.get_function(symbol).name = _EXPORTED + name
            module.link_in(part)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and not value.name.startswith(_EXPORTED):
                value.linkage = "internal"
        # With its helpers private, LLVM sees that none can fail and drops the wrappers' calls into Python.
        passes = binding.create_new_module_pass_manager()
        passes.add_ipsccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, binding.create_pass_builder(self.machine, binding.create_pipeline_tuning_options()))
        return module


class Linker:
    """Loads object files into this process. It takes the compiler for its own."""

    def __init__(self, compiler: Compiler) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), compiler.machine)

    def add(self, object_code: bytes) -> None:
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def function_address(self, name: str) -> int:
        address: int = self._engine.get_function_address(_EXPORTED + name)
        return address

    def variable_address(self, symbol: str) -> int:
        address: int = self._engine.get_global_value_address(symbol)
        return address
