"""Transparent huge pages, without which a TPU from v5e on starts slowly."""

from launcher.devices.host import Host
from launcher.devices.sysroot import read, system_path
from launcher.doctor.result import Result

_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"


def check(host: Host) -> Result | None:
    setting = read(system_path(_HUGE_PAGES))
    if not (setting and any(chip.generation.uses_vfio for chip in host.tpus.chips)):
        return None
    if "[always]" in setting:
        return Result("ok", "transparent huge pages are on")
    summary = "transparent huge pages are off, so the TPU starts slowly"
    return Result("warn", summary, f"echo always | sudo tee {_HUGE_PAGES}")
