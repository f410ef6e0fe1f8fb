"""Find the messages in a log, whose lines may be wrapped, interleaved, and led by a launcher's prefix.

No launcher is known by name. A prefix is what lines repeat at their start, apart from their numbers.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from repros.base.text import printable

_OPENING = re.compile(r"\b\w+(?:Error|Exception|Warning):")  # a class, and not a log level such as "Warning:"
_TOKEN = re.compile(r"\w+|\S")
_CLOCK = re.compile(r"\d+:\d\d:\d\d(?:[.,]\d+)?|\d+\.\d{3,}")
_DECORATION = re.compile(r"\\[nr]|[^!-~]")  # PyTorch's messages are ASCII, and a box drawn around them is not
_TORCH = re.compile(
    r"(?<![\w-])(?:py)?torch(?:[ _.]{0,3}version_{0,2}(?: is)?)?[\s\"':=(-]{1,40}v?([12]\.\d{1,2}\.\d{1,2})\b",
    re.IGNORECASE,
)
# Warnings speak of other releases: "deprecated since PyTorch 2.4.0", "In PyTorch 1.1.0 and later".
_BEFORE_ANOTHER = re.compile(
    r"\b(in|since|from|of|to|until|before|after|than|for|requires?|needs?|install) $", re.IGNORECASE
)
_AFTER_ANOTHER = re.compile(r" (and|or) (later|newer|above|higher|earlier|older)|\+(?!\w)")
_PREFIX_CHARACTERS = 300
_MESSAGE_LINES = 150  # enough for eight ranks that wrap the same message at once
_MESSAGE_CHARACTERS = 2000
_MOST_MESSAGES, _MOST_REPEATS = 50, 3
# Each possible reading, without white space. Only a match can tell which one stripped the right prefix.
Message = tuple[str, ...]


def squeezed(text: str) -> str:
    """Without white space, so that it does not matter where a line was wrapped."""
    return _DECORATION.sub("", text)


def _shape(text: str) -> list[str]:
    """One pattern for each token. Those with a digit, such as times and process ids, may vary."""
    tokens = _TOKEN.findall(text[:_PREFIX_CHARACTERS])
    return [r"\s*(?=[^\W\d]*\d)\w+" if re.search(r"\d", token) else rf"\s*{re.escape(token)}" for token in tokens]


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _joined(first: str, rest: Sequence[str]) -> str:
    text = "\n".join(rest)[: 4 * _MESSAGE_CHARACTERS]
    return squeezed(first + _OPENING.split(text, maxsplit=1)[0])[:_MESSAGE_CHARACTERS]


def _readings(lead: str, first: str, following: Sequence[str]) -> Iterator[str]:
    """The readings of the message that opens with `first`. Its prefix is part of `lead`, the text before `first`."""
    shape = _shape(lead)
    for length in sorted({_shared(shape, _shape(line)) for line in following} | {0}):
        prefix = re.compile("".join(shape[:length]))
        alike = [(_CLOCK.sub("", found[0]), line[found.end() :]) for line in following if (found := prefix.match(line))]
        yield _joined(first, [text for _, text in alike])
        if own := prefix.match(lead):  # ranks that print at once differ in more than the time
            yield _joined(first, [text for sender, text in alike if sender == _CLOCK.sub("", own[0])])


def _usual_prefix(lines: Sequence[str]) -> re.Pattern[str]:
    """What most lines start with."""
    shapes = [_shape(line) for line in lines[:: len(lines) // 200 + 1] if line.strip()]
    usual: list[str] = []
    while shapes:
        starts = Counter(tuple(shape[: len(usual) + 1]) for shape in shapes if len(shape) > len(usual))
        start, times = max(starts.items(), key=lambda item: item[1], default=((), 0))
        if times <= 0.75 * len(shapes):
            break
        usual = list(start)
    return re.compile("".join(usual))


def torch_version(log: str) -> str | None:
    """The release that the log says it ran on. None if it names none, or several."""
    log, named = printable(log), set()
    for found in _TORCH.finditer(log):
        before = log[max(0, found.start() - 12) : found.start()]
        if not _BEFORE_ANOTHER.search(before) and not _AFTER_ANOTHER.match(log, found.end()):
            named.add(found[1])
    return named.pop() if len(named) == 1 else None


def read(log: str) -> tuple[Message, list[Message]]:
    """The whole log as one message, and its last different errors and warnings, in order."""
    lines = printable(log.replace("\r\n", "\n").replace("\r", "\n")).split("\n")
    usual = _usual_prefix(lines)
    bare = (line[found.end() :] if (found := usual.match(line)) else line for line in lines)
    whole = tuple(dict.fromkeys([squeezed("".join(lines)), squeezed("".join(bare))]))

    messages: list[Message] = []
    taken: Counter[str] = Counter()
    for number in reversed(range(len(lines))):
        line = lines[number]
        opening = _OPENING.search(line)
        if opening is None:
            continue
        lead, first = line[: opening.start()], line[opening.start() :]
        kind = "warning" if opening[0].endswith("Warning:") else "error"
        if taken[first] < _MOST_REPEATS and taken[kind] < _MOST_MESSAGES:  # so that no flood crowds out the rest
            taken.update([first, kind])
            following = lines[number + 1 : number + _MESSAGE_LINES]
            messages.append(tuple(dict.fromkeys(_readings(lead, first, following))))
    return whole, messages[::-1]
