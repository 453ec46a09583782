"""Runs the CPU kernels' machine code for other processors under an emulator. `__main__.py` says how."""
