"""Results arranged as cases by releases, for every renderer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from repros.base.text import count
from repros.suite.results import Batch, Result

SYMBOLS = {"surprise": "!", "reproduced": "●", "clean": "○", "changed": "≠", "skipped": "-", "untested": "?"}


@dataclass(frozen=True)
class Column:
    title: str
    batch: Batch

    @property
    def environment(self) -> str:
        batch = self.batch
        packages = [f"{name} {version}" for name, version in batch.packages.items()]
        device = f"{batch.device} ({batch.device_name})" if batch.device_name else batch.device
        return ", ".join(filter(None, [*packages, batch.python and f"Python {batch.python}", device]))


@dataclass(frozen=True)
class Cell:
    column: Column
    results: list[Result]

    @property
    def status(self) -> str:
        if any(result.surprise for result in self.results):
            return "surprise"
        if any(result.unanswered for result in self.results):
            return "untested"
        if any(result.has_changed for result in self.results):
            return "changed"
        deciding = [result for result in self.results if result.role == "failure"] or self.results
        outcomes = {result.outcome for result in deciding}
        return next((each for each in ("reproduced", "clean", "skipped") if each in outcomes), "untested")

    @property
    def symbol(self) -> str:
        return SYMBOLS[self.status]


@dataclass(frozen=True)
class Grid:
    columns: list[Column]
    rows: dict[str, list[Cell]]

    @property
    def surprises(self) -> list[tuple[Column, Result]]:
        return [(column, result) for column in self.columns for result in column.batch.results if result.surprise]

    @property
    def changes(self) -> list[tuple[Column, Result]]:
        return [(column, result) for column in self.columns for result in column.batch.results if result.has_changed]

    @property
    def symbols(self) -> dict[str, str]:
        return {status: symbol for status, symbol in SYMBOLS.items() if status != "changed" or self.changes}

    @property
    def legend(self) -> str:
        return "  ".join(f"{symbol} {status}" for status, symbol in self.symbols.items())

    @property
    def warnings(self) -> list[tuple[str, str]]:
        """Each one once, with the titles of the columns that it is about."""
        titles: dict[str, list[str]] = {}
        for column in self.columns:
            notices = (notice for result in column.batch.results for notice in result.notices)
            for warning in (*notices, *column.batch.warnings, *_reuse(column.batch)):
                titles.setdefault(warning, []).append(column.title)
        return [(", ".join(each), warning) for warning, each in titles.items()]

    @property
    def untested(self) -> list[Column]:
        return [column for column in self.columns if column.batch.untested]

    @property
    def headline(self) -> str:
        results = [result for column in self.columns for result in column.batch.results]
        devices = " and ".join(sorted({column.batch.device for column in self.columns if column.batch.ran}))
        where = count(len(self.columns), "environment") + (f" on {devices}" if devices else "")
        return f"{where}: {tally(results)}" + (f", {len(self.untested)} untested" if self.untested else "")


def tally(results: Sequence[Result]) -> str:
    """Candidates are counted separately."""
    counted, candidates = ([each for each in results if each.candidate == apart] for apart in (False, True))
    if not candidates:
        return _tally(counted)
    return (f"{_tally(counted)}; " if counted else "") + f"candidates: {_tally(candidates)}"


def _tally(results: Sequence[Result]) -> str:
    outcomes = Counter(result.status for result in results)
    parts = [f"{outcomes[name]} {name}" for name in ("reproduced", "clean", "skipped") if outcomes[name]]
    if changed := sum(result.has_changed for result in results):
        parts.append(f"{changed} with changed numbers")
    if outcomes["untested"]:
        parts.append(f"{outcomes['untested']} with no answer")
    return ", ".join([*parts, count(outcomes["surprise"], "surprise")])


def _reuse(batch: Batch) -> Iterator[str]:
    if reused := [result for result in batch.results if result.reused]:
        cases = ", ".join(dict.fromkeys(result.case for result in reused))
        yield (
            f"reused {len(reused)} of {count(len(batch.results), 'result')} from an interrupted run, measured from "
            f"{min(result.reused for result in reused)} on: {cases}. If an input has changed since, pass --fresh."
        )


def _row(result: Result) -> str:
    """Fixes and controls share the row of `reported`; every other failure has its own. So do candidates."""
    has_own = result.role == "failure" and result.variant != "reported"
    name = f"{result.case}:{result.variant}" if has_own else result.case
    return f"{name} (candidate)" if result.candidate else name


def _title(batch: Batch) -> str:
    return batch.label or batch.packages.get("torch", "unknown").partition("+")[0]


def _order(batch: Batch) -> tuple[Version, str]:
    try:
        return Version(batch.packages.get("torch", "")), _title(batch)
    except InvalidVersion:
        return Version("9999"), _title(batch)


def _weight(result: Result) -> tuple[bool, ...]:
    has_run = result.outcome != "skipped"
    return result.surprise, has_run, result.unanswered, result.has_changed, bool(result.earlier_attempts)


def _merged(batches: Iterable[Batch]) -> list[Batch]:
    """One batch per environment. A repeated trial counts once, and no repeat hides a surprise or a run cut short."""
    alike: dict[object, list[Batch]] = {}
    for batch in batches:
        key = (_title(batch), frozenset(batch.packages.items()), batch.python, batch.device, batch.device_name)
        alike.setdefault(key, []).append(batch)
    merged = []
    for group in alike.values():
        kept: dict[object, Result] = {}
        for result in (result for batch in group for result in batch.results):
            trial = result.case, result.variant, result.setup
            kept[trial] = max(result, kept.get(trial, result), key=_weight)
        untested = "; ".join(sorted({batch.untested for batch in group if batch.untested}))
        warnings = sorted({warning for batch in group for warning in batch.warnings})
        merged.append(replace(group[-1], results=list(kept.values()), untested=untested, warnings=warnings))
    return sorted(merged, key=_order)


def _distinct_title(batch: Batch, batches: Sequence[Batch]) -> str:
    def facts(each: Batch) -> list[str]:
        packages = [f"{name} {version}" for name, version in each.packages.items()]
        return [each.device, each.device_name, each.python and f"py{each.python}", *packages]

    same_title = [facts(other) for other in batches if _title(other) == _title(batch)]
    return " ".join([_title(batch), *(f for f in facts(batch) if f and any(f not in other for other in same_title))])


def arrange(batches: Iterable[Batch]) -> Grid:
    merged = _merged(batches)
    columns = [Column(_distinct_title(batch, merged), batch) for batch in merged]
    rows: dict[str, list[Cell]] = defaultdict(lambda: [Cell(column, []) for column in columns])
    for index, batch in enumerate(merged):
        for result in batch.results:
            rows[_row(result)][index].results.append(result)
    order = sorted(rows, key=lambda name: (all(cell.status != "surprise" for cell in rows[name]), name.split(":")))
    return Grid(columns, {name: rows[name] for name in order})
