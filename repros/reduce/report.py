"""The Markdown for an issue. Of each path, only the file's name is left."""

from __future__ import annotations

import re

from repros.base.markdown import block, code
from repros.base.places import place_rows, row
from repros.base.secrets import Secrets
from repros.explainer.findings import Record, describe
from repros.reduce.reduction import SIGNATURE, Reduced

_LIBRARIES = re.compile(r"""(?<![\w.])/[^"\n]*?-packages/""")
_FOLDERS = re.compile(r"""(?<=File ")/[^"\n]*/|(?<![\w.)\]/])/(?:[^\s/"':]+/)+(?=[^\s/])""")


def explanation(finding: Record) -> str:
    if "advice" in finding:
        return describe(finding)
    rows = (line for each in finding["places"] for line in place_rows(each["role"], each, 0))
    message = [row("message", finding["message"])] if "message" in finding else []
    return "\n".join([f"{finding['kind']}: {finding['headline']}", *rows, *message])


def _with_short_paths(value: object) -> object:
    if isinstance(value, dict):
        return {
            key: str(each).rpartition("/")[2] if key == "file" else _with_short_paths(each)
            for key, each in value.items()
        }
    return [_with_short_paths(each) for each in value] if isinstance(value, list) else value


def markdown(reduced: Reduced, finding: Record, secrets: Secrets) -> str:
    def shown(text: str) -> str:
        return block(_FOLDERS.sub("", _LIBRARIES.sub("", secrets.masked(text))).strip())

    short = _with_short_paths(finding)
    assert isinstance(short, dict)
    parts = [
        f"<!-- {SIGNATURE} -->",
        "### Script",
        block(reduced.text.strip(), "python", limit=len(reduced.text)),
        "### Its output",
        shown(reduced.output),
        *["With the argument `fixed`, it passes."] * reduced.has_fix,
        "### In the original job",
        shown(explanation(short)),
        "### Versions",
        "\n".join(f"- {name}: {code(version)}" for name, version in reduced.versions.items()),
    ]
    return "\n\n".join(parts) + "\n"
