"""The child process of `launch doctor numerics`. It prints its findings as one line of JSON."""

import json
from dataclasses import replace
from typing import Any

from launcher.devices.device import by_kind, summarize
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.gate import admit
from launcher.engine.numerics.comparison import compare_families, tiny_demand
from launcher.engine.numerics.tiny_models import tiny_spec
from launcher.errors import LaunchError, as_flag
from launcher.mesh.axes import MeshShape
from launcher.mesh.fit import fitting_plan
from launcher.runtime.devices import start_devices
from launcher.runtime.kernels import native_types
from launcher.runtime.process_group import ProcessGroup


def _examine() -> dict[str, Any]:
    """The findings for each family, split over this host's devices of the kind that has the most memory."""
    kinds = by_kind(admit(Host(), DeviceRequest()).devices).values()
    found = max(kinds, key=lambda devices: sum(device.memory_bytes for device in devices))
    demand = tiny_demand(tiny_spec("gpt2", len(found)), "auto")
    plan = fitting_plan(replace(demand, mesh=MeshShape(model=len(found))), found).plan
    group = ProcessGroup()
    devices = start_devices(plan.devices, None, group)

    from launcher.engine.numerics.first_use import remember  # it imports JAX, which start_devices must do first

    precisions = ["auto"]
    if plan.platform != "cpu":  # 16-bit arithmetic takes other kernels, such as cuDNN's attention
        precisions.append(native_types(devices[0])[0])
    errors = {}
    faults = []
    for precision in precisions:
        comparisons = compare_families(plan, devices, precision, group)
        remember(plan, devices, precision, passed=all(each.passes for each in comparisons))
        errors[precision] = max(each.error for each in comparisons)
        faults += [str(each) for each in comparisons if not each.passes]
    return {"devices": summarize(plan.devices), "largest_errors": errors, "faults": faults}


def main() -> None:
    try:
        report = _examine()
    except LaunchError as error:
        report = {"errors": [error.message(as_flag)]}
    except Exception as error:
        report = {"errors": [f"{type(error).__name__}: {error}"]}
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
