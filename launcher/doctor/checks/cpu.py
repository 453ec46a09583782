"""The processor, and the cores and memory that this process may use."""

from launcher.devices.cpu import instruction_set, usable_cores
from launcher.devices.host import Host
from launcher.doctor.result import Result
from launcher.util.sizes import format_bytes


def check(host: Host) -> Result:
    cpu = host.devices_of("cpu")[0]
    vectors = instruction_set()
    cores = usable_cores()
    facts = {"cores": cores, "instruction_set": vectors}
    summary = (
        f"{cpu.kind}: {cores} usable {'core' if cores == 1 else 'cores'}, {vectors or 'no AVX2'}, "
        f"{format_bytes(cpu.free_bytes)} free of {format_bytes(cpu.memory_bytes)}"
    )
    if vectors is None:
        return Result("warn", summary, "# this is slow: in a virtual machine, choose the CPU type 'host'", facts=facts)
    return Result("ok", summary, facts=facts)
