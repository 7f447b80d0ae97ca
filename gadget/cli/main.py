"""The entry point of the `zsdugp` process."""

import gc
import signal
import sys

from gadget.runtime import tune_process


def main() -> None:
    """Set up the process, and run the command in `sys.argv`."""
    # Unwind as Ctrl-C does, so that temporary files are removed.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # `nohup` sets SIG_IGN
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    tune_process()
    try:
        from gadget.cli.app import run_command  # inside `try`, because Ctrl-C can interrupt the import

        run_command()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()
