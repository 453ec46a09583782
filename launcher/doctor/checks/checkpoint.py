"""Whether a model's tensors match its config, from their headers alone."""

from typing import TYPE_CHECKING

from launcher.devices.host import Host
from launcher.doctor.result import Result
from launcher.errors import as_flag
from launcher.util.sizes import format_bytes

if TYPE_CHECKING:
    from launcher.preflight.stages import Preflight


def check(preflight: "Preflight", _host: Host) -> Result:
    checkpoint = preflight.source.checkpoint
    preflight.sampling_defaults  # noqa: B018 - it lies with the weights, and a prediction would refuse it
    if not checkpoint.is_downloaded():
        summary = f"{checkpoint} is not downloaded, so it is unchecked"
        return Result("warn", summary, "# the first prediction fetches it")
    tensors = preflight.tensors.values()
    size = sum(tensor.nbytes for tensor in tensors)
    summary = f"{preflight.source}: all {len(tensors)} tensors have the right shapes, {format_bytes(size)}"
    if advice := preflight.precision_advice:
        summary += f"\n{advice.message(as_flag)}"
    return Result("ok", summary)
