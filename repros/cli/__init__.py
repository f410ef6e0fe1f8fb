"""Arguments in, exit code out. Each command imports what it needs when it runs, so that --help is quick."""

from __future__ import annotations

import contextlib
import signal
import sys

from repros.base.errors import ReprosError, WrongCall
from repros.base.text import inert, printable
from repros.cli.streams import Stream


def _run_command() -> None:
    from repros.cli.app import app

    out = Stream(sys.stdout)
    if sys.stdout and sys.stderr:
        sys.stdout, sys.stderr = out, Stream(sys.stderr)
    try:
        app(prog_name="repros")
    finally:
        if sys.stdout is out:
            with contextlib.suppress(BrokenPipeError):
                out.flush()
        if out.error:
            raise WrongCall(f"Cannot write to standard output: {out.error.strerror}. Send it elsewhere.")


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
        _run_command()
    except ReprosError as error:
        print(inert(f"repros: {printable(str(error))}"), file=sys.stderr)
        sys.exit(error.exit_code)
