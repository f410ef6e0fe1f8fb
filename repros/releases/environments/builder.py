"""Have uv resolve a recipe and install it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from repros.base.errors import NoAnswer
from repros.base.text import redacted
from repros.releases.environments import companions, pythons
from repros.releases.environments.cache import GB, Cache, Entry, digest
from repros.releases.environments.indexes import Index
from repros.releases.environments.indexes.settings import Address
from repros.releases.environments.recipe import Recipe, resolve
from repros.releases.environments.uv import Uv
from repros.releases.inside import exit_recorder

EXIT_RECORDER = Path(exit_recorder.__file__).read_bytes()


def _estimate(recipe: Recipe, pins: Sequence[str]) -> int:
    """Bytes that an install may take: the index gives wheel sizes, but not those of their dependencies."""
    largest = sum(max(file.size or 0 for file in part.release.files) for part in recipe.pinned)
    return 7 * GB if any(pin.startswith("nvidia-") for pin in pins) else 4 * largest


@dataclass(frozen=True)
class Builder:
    cache: Cache
    index: Index
    uv: Uv
    python: pythons.Python | None  # None: the first that suits each recipe
    on_status: Callable[[str], None]

    def with_indexes(self, packages: Sequence[str]) -> Uv:
        """A uv that sees `packages` as `Index` does. Call it only under the cache's `write_lock`."""
        order = self.index.order()
        folder = self.cache.folder("pages") / digest(order)  # uv caches a wheel by the address of its index
        shutil.rmtree(folder, ignore_errors=True)
        self.index.write_overrides(folder, packages)
        indexes, settings = [Address(folder.as_uri())] if folder.exists() else [], dict(self.uv.settings)
        for index in order:
            options = dict(index.options)
            if self.index.is_pytorch_index(index):
                # It answers 403 for what it lacks. From any other index, that is a refusal, and must stop uv.
                options.setdefault("ignore-error-codes", [403])
            if self.index.is_pytorch_index(index) or not self.index.has_dates(index):
                options["exclude-newer"] = False  # which would hide all that it holds
            indexes.append(replace(index, options=options))
        # Go on to a version that only PyTorch's index or an extra of pip's has, but never past a private index.
        if len(order) > 1 and all(map(self.index.is_pytorch_index, self.index.settings.first)):
            settings["index-strategy"] = "unsafe-first-match"
        return replace(self.uv, settings=settings, indexes=indexes)

    def build(self, recipe: Recipe, path: Path) -> dict[str, Any]:
        """Returns the notes to keep with it."""
        uv = self.with_indexes([Requirement(each).name for each in recipe.requirements])
        self.on_status(f"resolving {recipe.subject}")
        python, pins = resolve(uv, recipe, [self.python] if self.python else pythons.candidates(uv))
        self.cache.make_room(needed := _estimate(recipe, pins))
        if uv.stop and not (self.cache.has_room(needed) and shutil.disk_usage(self.cache.root).free > 2 * needed):
            raise NoAnswer("the subject that is running may need the room")
        self.on_status(f"installing {recipe.subject} on {python}")
        try:
            uv("venv", "--quiet", "--no-project", "--python", python.request, path)
            with tempfile.NamedTemporaryFile("w", encoding="utf-8") as listed:
                print(*pins, sep="\n", file=listed, flush=True)
                uv("pip", "install", "--quiet", "--no-deps", "--python", path, *recipe.uv_options, "-r", listed.name)
        except NoAnswer as failure:
            raise NoAnswer(f"it does not install on {python}: {failure}") from None
        site = next(path.glob("lib/*/site-packages"))
        (site / "_repros_exit_recorder.py").write_bytes(EXIT_RECORDER)
        (site / "_repros_exit_recorder.pth").write_text("import _repros_exit_recorder; _repros_exit_recorder.start()\n")
        return {
            "requirements": list(map(redacted, recipe.requirements)),
            "python": str(python),
            "warnings": list(companions.warnings(self.index, recipe, Entry(path).distributions, python.minor)),
            "checks": {},
        }
