"""Arguments in, exit code out. Each command imports what it needs when it runs, so that --help is quick."""

from __future__ import annotations

import signal
import sys

from repros.base.errors import ReprosError
from repros.base.text import printable


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if a parent had it ignored, every exit code would be lost
    try:
        if sys.argv[1:2] == ["explain"]:
            from repros.cli.explain import explain

            sys.exit(explain(sys.argv[2:]))
        for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that no child is left behind
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
        from repros.cli.app import app

        app(prog_name="repros")
    except ReprosError as error:
        print(f"repros: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
