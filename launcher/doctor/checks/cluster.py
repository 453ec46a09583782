"""This process's place among several, and proxies that would keep them apart."""

import os
import shlex

from launcher.devices.host import Host
from launcher.doctor.result import Result

_PROXIES = ("http_proxy", "https_proxy", "grpc_proxy")


def check(host: Host) -> Result | None:
    cluster = host.cluster
    if cluster is None:
        return None
    place = "a process" if cluster.process_id is None else f"process {cluster.process_id}"
    summary = f"{place} of {cluster.processes} in this {cluster.kind}"
    if cluster.processes > 1 and cluster.coordinator:
        summary += f", whose first is at {cluster.coordinator}"
    proxies = [name for name in os.environ if name.lower().endswith(_PROXIES)]
    if cluster.processes > 1 and proxies:
        summary += "\nA proxy can keep the processes from joining."
        return Result("warn", summary, f"unset {shlex.join(proxies)}")
    return Result("ok", summary)
