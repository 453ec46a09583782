"""The entry of `launch`. It imports the commands only once Ctrl-C is taken care of."""

from launcher.util.interrupts import INTERRUPTED, orderly_interrupts


def main() -> None:
    try:
        with orderly_interrupts():
            from launcher.cli import app

            app.main()
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
