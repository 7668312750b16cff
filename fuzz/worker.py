"""Trials in a child process, so that a crash, a hang or a leak costs one module."""

import contextlib
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Collection
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil

from fusetir.testing import MissingTool
from fusetir.testing.example import Example
from fusetir.testing.programs.program import Program
from fuzz.faults import Fault, Outcome
from fuzz.subjects import Subject
from fuzz.trial import UNFUSED, Trial

POLL_SECONDS = 0.2
RUNNING_STEPS = ("cpu", "kernels", "optimized", "optimized_for_the_cpu", "races", "vectors")


@dataclass(frozen=True)
class Limits:
    """For one module."""

    seconds: float = 120
    megabytes: int = 4096


class StoppedError(Exception):
    """The worker was told to stop during a trial."""


class Worker:
    """Runs one trial at a time, and starts a new child when the last one is lost."""

    def __init__(self, subject: Subject, limits: Limits) -> None:
        self._subject, self._limits = subject, limits
        self._child: _Child | None = None
        self._is_stopped = False

    def run(self, program: Program, oracles: Collection[str]) -> Outcome:
        ending = self._attempt(program, oracles)
        if isinstance(ending, Outcome):
            return ending
        if ending.step == "peer":
            # Stock's FuseTIR took the process down, so there is nothing to equal.
            return self.run(program, [oracle for oracle in oracles if oracle != "stock"])
        if ending.step in ("prepare", UNFUSED):
            return Outcome(excused=(ending,))
        if ending.step in RUNNING_STEPS and (unfused := self.run(program, [UNFUSED])).excused:
            return unfused
        return Outcome(faults=(ending,))

    def _attempt(self, program: Program, oracles: Collection[str]) -> Outcome | Fault:
        """The trial's outcome, or the fault that ended the child."""
        if self._child is None:
            self._child = _Child(self._subject)
            self._receive(self._child, deadline=math.inf)
        child, step = self._child, "prepare"
        deadline = time.monotonic() + self._limits.seconds
        try:
            child.pipe.send((program, oracles))
            while isinstance(message := self._receive(child, deadline), str):
                step = message
        except (EOFError, ConnectionError):
            child.process.join()
            cause = f"crash with {_ending(child.process.exitcode or 0)}"
        except TimeoutError:
            cause = f"hang for {self._limits.seconds:g} s"
        except MemoryError:
            cause = f"more than {self._limits.megabytes} MB of memory"
        else:
            if isinstance(message, MissingTool):
                raise message
            # TVM keeps some memory for each module that it builds.
            if child.usage.memory_info().rss > self._limits.megabytes * 2**20 / 2:
                self.close()
            return message
        self.close()
        return Fault(step, cause, f"The process was lost in the step {step!r}: {cause}.")

    def _receive(self, child: "_Child", deadline: float) -> str | Outcome | MissingTool:
        while not self._is_stopped:
            if child.pipe.poll(POLL_SECONDS):
                return child.pipe.recv()
            if time.monotonic() > deadline:
                raise TimeoutError
            if deadline < math.inf and child.megabytes() > self._limits.megabytes:
                raise MemoryError
        raise StoppedError

    def stop(self) -> None:
        """Make `run` raise `StoppedError`. Any thread may call it."""
        self._is_stopped = True

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None


class _Child:
    def __init__(self, subject: Subject) -> None:
        # A process that has imported TVM cannot use CUDA after a fork.
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, subject))
        self.process.start()
        other_end.close()
        self.usage = psutil.Process(self.process.pid)

    def _family(self) -> list[psutil.Process]:
        """The child, and the compilers and emulators that it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.usage, *self.usage.children(recursive=True)]
        return []

    def megabytes(self) -> float:
        total = 0
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / 2**20

    def kill(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.join()
        self.pipe.close()


def _ending(exit_code: int) -> str:
    return signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"


def _serve(pipe: Connection, subject: Subject) -> None:
    os.setpgrp()  # Ctrl-C is for the campaign, which then ends its children.
    os.environ["TVM_BIND_THREADS"] = "0"  # Or TVM would bind every child to the same cores.
    # TVM's native warnings would tear the progress bar.
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    pipe.send("ready")
    with contextlib.suppress(EOFError):
        while True:
            program, oracles = pipe.recv()
            try:
                pipe.send(Trial(Example(program), subject, pipe.send).run(oracles))
            except MissingTool as error:
                pipe.send(error)
