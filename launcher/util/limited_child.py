"""The child of `limited.run_limited`. It runs as a script, and imports only the standard library."""

import contextlib
import json
import resource
import runpy
import signal
import sys


def main() -> None:
    script, request, seconds, most_bytes = json.load(sys.stdin)
    answer = runpy.run_path(script)["answer"]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and ours may be lower already
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    json.dump(answer(request), sys.stdout)


if __name__ == "__main__":
    main()
