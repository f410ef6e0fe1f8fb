"""Join the explanations of a job's processes into one, and print and save that while the job runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from repros.base import files
from repros.base.errors import NoAnswer, WrongCall
from repros.explainer.explanation import Announcer, Explanation, say
from repros.explainer.settings import Settings
from repros.watch.job import supervisor
from repros.watch.job.collector import Task
from repros.watch.job.link import Message


def task_for(settings: Settings) -> Task:
    return Task("repros.explainer.job.inside:watch", str(settings))


def blank_explanation(settings: Settings) -> Explanation:
    """Its `merge` takes the job's messages."""
    explanation = Explanation()
    explanation.checked, explanation.subject = list(settings.kinds), "the script"
    return explanation


class Job:
    def __init__(self, command: Sequence[str], settings: Settings, json: Path | None) -> None:
        self._command, self._settings, self._json = command, settings, json
        self._explanation, self._announce = blank_explanation(settings), Announcer()
        self._saved_steps: int | None = None
        self.save_error: WrongCall | None = None

    def run(self) -> tuple[int, Explanation | None]:
        """The command's exit code, and the explanation, unless another rank's supervisor has collected it."""
        try:
            code, outcome = supervisor.run(self._command, task_for(self._settings), self._on_message)
        except OSError as error:
            raise NoAnswer(f"explain could not start the job: {error}. Check this machine's limits.") from None
        if outcome is None:
            return code, None
        self._explanation.finish(outcome.failure, outcome.was_killed)
        self._save()
        say(self._explanation.summary())
        return code, self._explanation

    def _on_message(self, message: Message) -> None:
        """A finding is saved at once. Steps come too often for that, and wait for the next empty message."""
        self._explanation.merge(message)
        if message.keys() - {"steps"} or (not message and self._explanation.steps != self._saved_steps):
            self._announce(self._explanation)
            self._save()

    def _save(self) -> None:
        try:
            if self._json:
                files.write_json(self._json, self._explanation.as_json())
            self._saved_steps, self.save_error = self._explanation.steps, None
        except WrongCall as error:  # a full disk: it has been printed, and is saved again with the next change
            self.save_error = error
