"""Whether a model's config can be read."""

from typing import TYPE_CHECKING

from launcher.devices.host import Host
from launcher.doctor.result import Result

if TYPE_CHECKING:
    from launcher.preflight.stages import Preflight


def check(preflight: "Preflight", _host: Host) -> Result:
    spec = preflight.config.spec
    summary = f"{spec.family}: {spec.layers} layers, {spec.heads} heads, width {spec.width}, context {spec.context}"
    return Result("ok", summary)
