"""Have uv resolve a recipe and install it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from repros.base.text import redacted
from repros.releases.environments import companions, pythons
from repros.releases.environments.cache import GB, Cache, Entry, digest
from repros.releases.environments.indexes import Index
from repros.releases.environments.indexes.settings import Address
from repros.releases.environments.recipe import Recipe, resolve
from repros.releases.environments.uv import Untestable, Uv
from repros.releases.inside import exit_recorder

EXIT_RECORDER = Path(exit_recorder.__file__).read_bytes()


def _estimate(recipe: Recipe, pins: Sequence[str]) -> int:
    """Bytes that an install may take: the index gives wheel sizes, but not those of their dependencies."""
    largest = sum(max(file.size or 0 for file in anchor.release.files) for anchor in recipe.anchors)
    return 7 * GB if any(pin.startswith("nvidia-") for pin in pins) else 4 * largest


@dataclass(frozen=True)
class Builder:
    cache: Cache
    index: Index
    uv: Uv
    python: pythons.Python | None  # None: the first that suits each recipe
    on_status: Callable[[str], None]

    def with_indexes(self, packages: Sequence[str]) -> Uv:
        """uv then sees `packages` as `Index` does. Only while the cache is `changing`."""
        order = self.index.order()
        folder = self.cache.folder("pages") / digest(order)  # uv caches a wheel by the address of its index
        shutil.rmtree(folder, ignore_errors=True)
        self.index.publish(folder, packages)
        pytorchs = [index for index in order if self.index.is_pytorchs(index)]
        # PyTorch's index answers 403 for what it lacks. From any other, that is a refusal, and must stop uv.
        order = [
            replace(each, table={"ignore-error-codes": [403], **each.table}) if each in pytorchs else each
            for each in order
        ]
        others = set(order) - {self.index.settings.default}
        return replace(
            self.uv,
            indexes=[Address(folder.as_uri()), *order] if folder.exists() else order,
            undated=[index for index in order if index in pytorchs or not self.index.has_dates(index)],
            # To a version that only PyTorch's index or an extra of pip's has. Never from a private index.
            falls_through=bool(others) and set(self.index.settings.first) <= set(pytorchs),
        )

    def build(self, recipe: Recipe, path: Path) -> dict[str, Any]:
        """Returns the notes to keep with it."""
        uv = self.with_indexes(recipe.packages)
        self.on_status(f"resolving {recipe.subject}")
        python, pins = resolve(uv, recipe, [self.python] if self.python else pythons.candidates(uv))
        self.cache.make_room(needed := _estimate(recipe, pins))
        if uv.stop and not (self.cache.has_room(needed) and shutil.disk_usage(self.cache.root).free > 2 * needed):
            raise Untestable("the subject that is running may need the room")
        self.on_status(f"installing {recipe.subject} on {python}")
        try:
            uv("venv", "--quiet", "--no-project", "--python", python.request, path)
            with tempfile.NamedTemporaryFile("w", encoding="utf-8") as listed:
                print(*pins, sep="\n", file=listed, flush=True)
                uv("pip", "install", "--quiet", "--no-deps", "--python", path, *recipe.uv_options, "-r", listed.name)
        except Untestable as failure:
            raise Untestable(f"it does not install on {python}: {failure}") from None
        site = next(path.glob("lib/*/site-packages"))
        (site / "_repros_exit_recorder.py").write_bytes(EXIT_RECORDER)
        (site / "_repros_exit_recorder.pth").write_text("import _repros_exit_recorder; _repros_exit_recorder.start()\n")
        installed = dict(Entry(path).distributions)
        return {
            "requirements": list(map(redacted, recipe.requirements)),
            "python": str(python),
            "warnings": list(companions.warnings(self.index, recipe, installed, python.minor)),
            "checks": {},
        }
