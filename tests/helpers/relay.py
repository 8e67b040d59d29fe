"""Runs some folders' tests in a child pytest, and shows each as a test of the parent.

The child writes a line of JSON for each event. The parent adds an item for each test that the child
collected, and replays that test's reports when the item's turn comes.
"""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.helpers.processes import process_group

LOG_LINES = 60  # shown of a child that died


@dataclass(frozen=True)
class Suite:
    """What one child runs. Folders are relative to pytest's root."""

    name: str
    own: tuple[str, ...]  # folders that only the child can import
    shared: tuple[str, ...] = ()  # folders that the parent runs too
    options: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def mark(self):
        return f"[{self.name}]"


def add_options(parser):
    parser.addoption("--relay", metavar="NAME:FILE", help="set by a parent for its child")


def configure(config, suites):
    if target := config.getoption("--relay"):
        config.pluginmanager.register(Sender(config, *target.split(":", 1)))
    elif suites:
        config.pluginmanager.register(Receiver(config, suites))


class Sender:
    """The child's plugin."""

    def __init__(self, config, name, file):
        self.config, self.name, self.file = config, name, Path(file)

    def send(self, kind, content=None):
        with self.file.open("a") as stream:
            stream.write(json.dumps([kind, content], default=str) + "\n")

    def send_report(self, report):
        hook = self.config.hook
        self.send("report", hook.pytest_report_to_serializable(config=self.config, report=report))

    def pytest_itemcollected(self, item):
        item.extra_keyword_matches.add(self.name)  # for `-k`

    def pytest_collectreport(self, report):
        if not report.passed:
            self.send_report(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        self.send("collected", [[item.nodeid, item.location] for item in session.items])

    def pytest_runtest_logreport(self, report):
        self.send_report(report)

    def pytest_runtest_logfinish(self):
        self.send("finished")


class Child:
    """The parent's end of one child."""

    def __init__(self, config, suite, selection, cleanup):
        self.config, self.suite = config, suite
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.log, events = folder / "log", folder / "events"
        self.events = cleanup.enter_context(events.open("w+"))
        self.waiting = []  # the ids of the tests whose reports have not been read
        self.results = {}  # by id, the reports that have been read and not replayed
        self.failed = self.death_reported = False

        option = config.option
        command = [sys.executable, "-m", "pytest", *selection, *suite.options, "-q"]
        command += [f"--relay={suite.name}:{events}", f"--rootdir={config.rootpath}"]
        command += ["-k", option.keyword, "-m", option.markexpr, f"--tb={option.tbstyle}"]
        command += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
        command += ["--collect-only"] * option.collectonly
        command += [f"--deselect={id.removesuffix(suite.mark)}" for id in option.deselect or ()]
        command += [f"--ignore={Path(path).absolute()}" for path in option.ignore or ()]
        command += [f"--ignore-glob={Path(glob).absolute()}" for glob in option.ignore_glob or ()]
        self.process = cleanup.enter_context(process_group(command, suite.variables, self.log))

    def next_event(self):
        line = ""
        while True:
            ended = self.process.poll() is not None  # before the read, so that no line is lost
            line += self.events.readline()
            if line.endswith("\n"):
                return json.loads(line)
            if ended:
                return "died", None
            time.sleep(0.05)

    def next_reports(self):
        """The reports up to the next other event, and that event."""
        reports = []
        while (event := self.next_event())[0] == "report":
            hook = self.config.hook
            report = hook.pytest_report_from_serializable(config=self.config, data=event[1])
            report.nodeid += self.suite.mark
            if isinstance(report.longrepr, list):  # A skip's reason is a tuple, which JSON lacks.
                report.longrepr = tuple(report.longrepr)
            self.failed |= report.failed
            reports.append(report)
        return reports, *event

    def death(self):
        self.death_reported = True
        status = f"The {self.suite.name} process exited with {self.process.wait()}."
        tail = self.log.read_text(errors="replace").splitlines()[-LOG_LINES:]
        return "\n".join([status, *tail])

    def collect(self, session):
        reports, kind, tests = self.next_reports()
        if kind == "died":
            reports.append(pytest.CollectReport(self.suite.mark, "failed", self.death(), []))
        for report in reports:
            self.config.hook.pytest_collectreport(report=report)
        items = [RelayedTest.of(session, self, *test) for test in tests or ()]
        self.waiting = [item.nodeid for item in items]
        return items

    def reports_of(self, item):
        if self.death_reported:
            reason = f"the {self.suite.name} process died before this test"
            return [item.report("setup", "skipped", (str(item.path), item.location[1], reason))]
        while item.nodeid not in self.results:  # `--lf` and `--ff` drop and reorder the items.
            reports, kind, _ = self.next_reports()
            if kind == "died":
                return [item.report("call", "failed", self.death())]
            self.results[self.waiting.pop(0)] = reports
        reports = self.results.pop(item.nodeid)
        # A child may still crash as it exits. Status 1 only says that a test failed.
        if not self.waiting and self.process.wait() not in (0, int(self.failed)):
            reports.append(item.report("teardown", "failed", self.death()))
        return reports


class RelayedTest(pytest.Item):
    @classmethod
    def of(cls, session, child, nodeid, location):
        file, line, title = location
        nodeid, title = nodeid + child.suite.mark, title + child.suite.mark
        item = cls.from_parent(session, name=nodeid, nodeid=nodeid, path=session.path / file)
        item.child, item.place = child, (item.path, line, title)
        item.add_marker(pytest.mark.timeout(0))  # The child applies each test's own limit.
        return item

    def reportinfo(self):
        return self.place

    def report(self, when, outcome, text):
        return pytest.TestReport(self.nodeid, self.location, {}, outcome, text, when)

    def runtest(self):
        raise NotImplementedError("the child runs it")


class Receiver:
    """The parent's plugin. The children run beside the parent's own tests, and are shown last."""

    def __init__(self, config, suites):
        self.config, self.suites, self.children = config, suites, []
        self.cleanup = ExitStack()
        config.add_cleanup(self.cleanup.close)

    def locate(self, argument):
        """The path of a command-line argument, and what follows it in a test's id."""
        path, colons, test = argument.partition("::")
        return (self.config.invocation_params.dir / path).resolve(), colons + test

    def folders(self, names):
        return [(self.config.rootpath / name).resolve() for name in names]

    def selection_for(self, suite):
        for argument in self.config.args:
            if any(argument.endswith(other.mark) for other in self.suites if other is not suite):
                continue
            path, test = self.locate(argument.removesuffix(suite.mark))
            for folder in self.folders(suite.own + suite.shared):
                if path.is_relative_to(folder):
                    yield f"{path}{test}"
                elif folder.is_relative_to(path):
                    yield str(folder)

    def only_for_a_child(self, argument):
        path, _ = self.locate(argument)
        return any(
            argument.endswith(suite.mark) or any(map(path.is_relative_to, self.folders(suite.own)))
            for suite in self.suites
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        for suite in self.suites:
            if selection := list(self.selection_for(suite)):
                self.children.append(Child(self.config, suite, selection, self.cleanup))
        self.config.args[:] = [word for word in self.config.args if not self.only_for_a_child(word)]

    def pytest_ignore_collect(self, collection_path):
        return self.only_for_a_child(str(collection_path)) or None

    @pytest.hookimpl(trylast=True)  # after `-k` and `-m`, which the children have applied
    def pytest_collection_modifyitems(self, session, items):
        for child in self.children:
            tests = child.collect(session)
            items += tests
            # The terminal counts the collected tests from such reports.
            report = pytest.CollectReport(child.suite.mark, "passed", None, tests)
            self.config.hook.pytest_collectreport(report=report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if not isinstance(item, RelayedTest):
            return None
        hook = self.config.hook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in item.child.reports_of(item):
            report.location = item.location
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True
