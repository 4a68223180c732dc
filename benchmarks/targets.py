"""Prints each measured figure beside its target, and turns the misses into an exit status."""

import sys


class Targets:
    def __init__(self):
        self.missed = 0

    def _report(self, title, value, holds, goal):
        self.missed += not holds
        print(f"{'met   ' if holds else 'MISSED'} {title}: {value:.3g} ({goal})", flush=True)

    def at_least(self, title, value, goal):
        self._report(title, value, value >= goal, f"at least {goal:.3g}")

    def at_most(self, title, value, goal):
        self._report(title, value, value <= goal, f"at most {goal:.3g}")

    def exit(self):
        sys.exit(int(self.missed > 0))
