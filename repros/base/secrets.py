"""Keep the secrets of a command out of all that people post: its own text, and whatever repeats it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property

from repros.base.text import redacted

MASK = "REDACTED"
_SHORTEST, _SHORTEST_VARIABLE = 4, 8  # that is masked wherever it stands. A shorter one would be part of many words
# A name that ends in one of these. A tokenizer's own tokens are no secret.
_NAME = r"""
    (?![\w.-]*?(?<![a-z])(?:pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|placeholder|per)[_-]token\b)
    [\w.-]*?(?:token|secret|passw(?:or)?d|passphrase|credentials?|signature|(?<![a-z])(?:auth|pat|pwd|sig)
        |(?:api|access|secret|private|license|wandb|hf)[_.-]?key|(?<=[?&])key)"""
_VALUE = r"""(?P<value>(?<=")[^"]+|(?<=')[^']+|[^\s'"&;|\0]+)"""
_NAMED = re.compile(
    rf"""(?<![\w.-])(?:(?=-){_NAME}[ \0]+(?!-)|{_NAME}['"]?(?:=|:\ *(?:(?:bearer|basic|token)\ +)?)
        |authorization:\ *\w+\ +)['"]?{_VALUE}""",
    re.I | re.X,
)
_WHOLE_WORD = re.compile(rf"(?:^|\0)(?:(?=-){_NAME}\0(?!-)|{_NAME}=)(?P<value>[^\0]+)(?=\0|$)", re.I | re.X)
_IN_A_URL = re.compile(r"://(?:[^/\s:@\0]*:)?(?P<value>[^/\s\0]+)@")
_BY_ITS_LOOK = re.compile(r"\b(?P<value>hf_[A-Za-z]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|sk-[\w-]{30,})")
_NOT_SECRET = "true", "false", "none", "null"


class Secrets:
    """The values that a command's words, or this process's variables, hold under a name such as `--hf-token`."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words = list(words)

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        text = "\0".join(self._words)
        found = (each for pattern in (_WHOLE_WORD, _NAMED, _BY_ITS_LOOK) for each in pattern.finditer(text))
        return [each.span("value") for each in found if each["value"].lower() not in _NOT_SECRET]

    @cached_property
    def values(self) -> list[str]:
        """The longest first."""
        text = "\0".join(self._words)
        own = [text[start:stop] for start, stop in self._spans] + _IN_A_URL.findall(text)
        variables = [value for name, value in os.environ.items() if re.fullmatch(_NAME, name, re.I | re.X)]
        found = {each for each in own if len(each) >= _SHORTEST}
        found |= {each for each in variables if len(each) >= _SHORTEST_VARIABLE and not os.path.exists(each)}
        return sorted(found, key=len, reverse=True)

    @property
    def words(self) -> list[str]:
        letters = list("\0".join(self._words))
        for start, stop in sorted(self._spans, reverse=True):
            letters[start:stop] = [MASK] + [""] * (stop - start - 1)
        return [self.masked(each) for each in "".join(letters).split("\0")] if self._words else []

    def masked(self, text: str) -> str:
        text = redacted(text)
        for each in self.values:
            text = text.replace(each, MASK)
        return text

    def masking(self, write: Callable[[bytes], object]) -> Callable[[bytes], None]:
        """For a stream, which an empty chunk ends. What may be the start of a secret waits for the next chunk."""
        values, held = list(map(os.fsencode, self.values)), b""

        def write_masked(chunk: bytes) -> None:
            nonlocal held
            data = held + chunk
            for each in values:
                data = data.replace(each, MASK.encode())
            starts = (size for each in values for size in range(1, len(each)) if data.endswith(each[:size]))
            cut = len(data) - (max(starts, default=0) if chunk else 0)
            write(data[:cut])
            held = data[cut:]

        return write_masked
