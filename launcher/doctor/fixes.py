"""The fixes that several checks offer."""

import shlex

from launcher.devices.cuda_libraries import has_cuda_library, has_driver, library_folders
from launcher.devices.packages import installed
from launcher.util.commands import pip

IF_YOURS = "  # if it is yours to end; or add --wait SECONDS"
ACCEPT_THE_CPU = "# --devices cpu hides this notice"


def clear_library_path() -> str:
    """The command that takes other CUDA libraries off LD_LIBRARY_PATH. A folder with only the driver's own stays."""
    drivers = [folder for folder in library_folders() if has_driver(folder) and not has_cuda_library(folder)]
    if drivers:  # such as a forward-compatibility package
        return f"export LD_LIBRARY_PATH={shlex.quote(':'.join(drivers))}"
    return "unset LD_LIBRARY_PATH"


def install_jax(extra: str) -> str:
    """The command that installs an extra of the JAX that is here. It is pinned, so that the parts stay in step."""
    package = f"jax[{extra}]" if extra else "jax"
    return pip("install", f"{package}=={installed('jax')}")
