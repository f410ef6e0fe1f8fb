import subprocess

from repros.base.errors import ReprosError
from repros.cli.app import app


def in_this_process(words, capsys):
    """Runs a command, which is quicker than starting Python for it. `stdout` has its errors too."""
    capsys.readouterr()
    try:
        code = app(list(map(str, words)), standalone_mode=False) or 0
    except ReprosError as error:
        code = error.exit_code
        print(error)
    return subprocess.CompletedProcess(words, code, capsys.readouterr().out)
