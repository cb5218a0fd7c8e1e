"""Writes each event to the journal, then adds it to the run's state, then shows it as progress."""

from harness.base.signals import uninterrupted
from harness.journal.journal import Journal
from harness.journal.state import EndedProbe, RunState
from harness.records import events
from harness.runner.progress import Narrator, Show


class Recorder:
    def __init__(self, journal: Journal, state: RunState, show: Show | None) -> None:
        self._journal, self._narrator = journal, Narrator(state, journal.redactor, show)
        self.state, self.redactor, self.folder = state, journal.redactor, journal.path.parent
        self.say, self.advise = self._narrator.say, self._narrator.advise

    def record(self, event: events.Event) -> EndedProbe | None:
        """Journal an event, add it to the run's state, and show it. Return the probe that it ended, if any.

        The state gets the event as it was written, with its secrets masked.
        """
        with uninterrupted():
            written = self._journal.append(event)
            ended = self.state.add(written)
        self._narrator.tell(written, ended)
        return ended

    def record_outcome(self, event: events.ProbeEnded | events.NotReady) -> EndedProbe:
        """Record how a probe or a failed boot ended, and return the ended probe."""
        ended = self.record(event)
        assert ended is not None
        return ended
