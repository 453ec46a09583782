"""Run as a script by checks/jax.py. Prints JAX's devices, and the errors that its plugins logged on the way."""

import json
import logging
import warnings

errors: list[str] = []


class _Recorder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # A backend's failure is logged only at INFO. The TPU's is routine on a machine without libtpu.
        failed = message.startswith("Unable to initialize backend") and "libtpu.so: cannot open" not in message
        if record.levelno >= logging.WARNING or failed:
            errors.append(f"{message}: {record.exc_info[1]}" if record.exc_info else message)


def main() -> None:
    logging.basicConfig(level=logging.INFO, handlers=[_Recorder()])
    devices = []
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: errors.append(str(message))
        try:
            import jax

            devices = [(device.platform, device.device_kind) for device in jax.local_devices()]
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    print(json.dumps({"devices": devices, "errors": errors}), flush=True)


if __name__ == "__main__":
    main()
