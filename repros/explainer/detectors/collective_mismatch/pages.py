"""What a rank posts of its collectives, and what two ranks' pages show. Pure functions of JSON."""

from __future__ import annotations

from typing import Any, NamedTuple, TypedDict

Line = list[Any]  # a file and a line, then those of the library that it led to


class Call(NamedTuple):
    number: int  # among its group's collectives
    name: str
    terms: str  # its size and its root
    line: Line | None
    step: int


class Page(TypedDict):
    state: str  # running, left, failed or unwatched
    is_whole: bool  # every collective was counted
    calls: dict[str, list[Any]]  # each group's latest
    waits_in: str | None  # the group whose latest collective holds up its thread
    line: Line | None  # where it is, if it has been quiet for a while, or where it left


class Clash(NamedTuple):
    group: str
    number: int


def calls(page: Page, group: str) -> list[Call]:
    return [Call(*each) for each in page["calls"].get(group, ())]


def count(page: Page, group: str) -> int:
    return calls(page, group)[-1].number + 1 if page["calls"].get(group) else 0


def call(page: Page, group: str, number: int) -> Call | None:
    return next((each for each in calls(page, group) if each.number == number), None)


def clash(ours: Page, theirs: Page, group: str) -> Clash | None:
    is_whole = ours["is_whole"] and theirs["is_whole"]
    both_wait = ours["waits_in"] == group and theirs["waits_in"] is not None
    # Torch's own count, which stands in for ours, may count sends too. So it needs both to be stuck.
    if is_whole or (both_wait and theirs["waits_in"] == group and count(ours, group) == count(theirs, group)):
        theirs_by_number = {each.number: each for each in calls(theirs, group)}
        for own in calls(ours, group) if is_whole else calls(ours, group)[-1:]:
            other = theirs_by_number.get(own.number)
            if other and (own.name, own.terms) != (other.name, other.terms):
                return Clash(group, own.number)
    if not is_whole:
        return None
    for gone, other_page in ((ours, theirs), (theirs, ours)):
        if gone["state"] == "left" and count(gone, group) < count(other_page, group):
            return Clash(group, count(gone, group))
    elsewhere = theirs["waits_in"] or ""
    they_wait_for_us = elsewhere in ours["calls"] and count(ours, elsewhere) < count(theirs, elsewhere)
    if both_wait and they_wait_for_us and count(theirs, group) < count(ours, group):
        return Clash(group, count(theirs, group))
    return None
