"""The fixes that several checks offer."""

from launcher.devices.packages import installed
from launcher.util.commands import pip

IF_YOURS = "  # if it is yours to end; or add --wait SECONDS"
ACCEPT_THE_CPU = "# --devices cpu hides this notice"


def install_jax(extra: str) -> str:
    """The command that installs an extra of the JAX that is here. It is pinned, so that the parts stay in step."""
    package = f"jax[{extra}]" if extra else "jax"
    return pip("install", f"{package}=={installed('jax')}")
