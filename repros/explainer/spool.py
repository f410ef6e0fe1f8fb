"""A folder through which every process of one run hands in its findings, even one that is then killed."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from repros import files
from repros.explainer.findings import Explanation, identity


def save(path: Path, explanation: Explanation) -> None:
    files.write_json(path, {"findings": explanation.findings, "notes": explanation.notes})


def writer(folder: Path) -> Callable[[Explanation], None]:
    name = uuid.uuid4().hex

    def write(explanation: Explanation) -> None:
        save(folder / f"{name}-{os.getpid()}.json", explanation)  # a fork inherits this writer

    return write


@contextlib.contextmanager
def opened() -> Iterator[Path]:
    """Under torchrun each rank is a `repros explain` of its own, so they meet in torchrun's folder."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name == "error.json" and error_file.parent.is_dir():
        shared = error_file.parent.parent / "repros"
        shared.mkdir(exist_ok=True)
        yield shared
    else:
        with tempfile.TemporaryDirectory(prefix="repros-") as name:
            yield Path(name)


@contextlib.contextmanager
def collected(folder: Path) -> Iterator[tuple[Explanation, Explanation]]:
    """All that was handed in, and the part that no other rank has printed. Ranks take turns here."""
    with (folder / "printed").open("a+", encoding="utf-8") as printed:
        fcntl.flock(printed, fcntl.LOCK_EX)
        printed.seek(0)
        old = printed.read().splitlines()
        everything, news = Explanation(), Explanation()
        for path in sorted(folder.glob("*.json")):
            handed_in = json.loads(path.read_bytes())
            for finding in handed_in["findings"]:
                everything.add(finding)
            for note in handed_in["notes"]:
                everything.note(note)
        news.findings = [finding for finding in everything.findings if ascii(identity(finding)) not in old]
        news.notes = everything.notes
        printed.writelines(f"{identity(finding)!a}\n" for finding in news.findings)
        yield everything, news
