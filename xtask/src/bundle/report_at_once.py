"""A pytest plugin that prints each failure when it happens.

pytest itself prints them at the end, which a run that crashes or runs out of time never reaches.
"""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        lines = report.longreprtext.splitlines()
        print(f"\nFailure in {report.nodeid}:", *lines[-10:], sep="\n", flush=True)
