"""Forecast a run's hours, GPU-hours and SLURM jobs, from its measured timings if it has any, or else by estimate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from algorithms.config.intervals import Interval
from algorithms.system.run_folder import Timings, saved_step
from launcher.planning.sizing.batch_sizes import Workload
from launcher.planning.sizing.step_time import Speed
from launcher.planning.slurm.placement import GB
from launcher.runs.run import Run
from launcher.terminal import amount, duration
from rewards.errors import InputError


def _measured_timings(run: Run, work: Workload) -> Timings | None:
    """The run's measured timings, from its attempts on this hardware with these batch sizes."""
    try:
        alike = [attempt for attempt in run.record.attempts if attempt.workload == work.fingerprint]
    except InputError:  # launching says what is wrong with the folder
        return None
    found = [timings for attempt in alike if (timings := Timings.read(run.timings_file(attempt.number)))]
    return Timings.joined(found) if found else None


@dataclass(frozen=True)
class Forecast:
    """How long a run will take, and how many jobs and GPU-hours it will need."""

    speed: Speed
    max_steps: int | None  # None while the data is out of reach
    job_seconds: int | None  # from the start of a SLURM job to its warning signal
    measured: Timings | None = None
    steps_done: int = 0
    first_step: int = 0  # a branch's steps up to this one are its parent's, and cost it nothing

    def branched_from(self, parent: Run, step: int) -> "Forecast":
        """This forecast for a run that goes on from `step` of another, with what that one has measured."""
        return replace(self, measured=_measured_timings(parent, self.work), steps_done=step, first_step=step)

    def informed_by(self, run: Run | None) -> "Forecast":
        """This forecast with the measured timings and the last saved step of `run`, if there is a run."""
        if run is None:
            return self
        return replace(self, measured=_measured_timings(run, self.work), steps_done=saved_step(run.folder))

    @property
    def work(self) -> Workload:
        return self.speed.work

    @cached_property
    def timings(self) -> Timings:
        """The measured timings, with estimates for whatever has not been measured."""
        estimated = self.speed.timings()
        measured = self.measured
        if measured and measured.evaluation_seconds is None:
            return replace(measured, evaluation_seconds=estimated.evaluation_seconds)
        return measured or estimated

    @property
    def measured_gb(self) -> float | None:
        """The run's measured peak memory in GB, comparable with the plan's total, or None if there is none.

        On a GPU only tensors are measured, so the runtime's allowance is added.
        """
        if not (self.measured and self.measured.peak_gb):
            return None
        runtime_gb = self.work.runtime_bytes / GB if self.work.placement.on_gpu else 0.0
        return self.measured.peak_gb + runtime_gb

    @property
    def memory_line(self) -> str | None:
        if self.measured_gb is None:
            return None
        return f"measured: {self.measured_gb:.1f} GB at the peak so far; longer prompts or completions may take more"

    def working_seconds(self, first: int, last: int) -> float:
        """The expected seconds of the steps after `first` up to `last`, with their evaluations and saves."""
        timings = self.timings
        train = self.work.config.train
        max_steps = self.max_steps or last
        evaluating = Interval.parse(train.eval_steps, max_steps)
        saving = Interval.parse(train.save_steps, max_steps)

        def times_due(every: int) -> int:
            """How many saves or evaluations, one each `every` steps, fall after step `first` up to step `last`.

            The last step always has one.
            """
            before_last = (last - 1) // every - first // every if every else 0
            return before_last + 1 if last > first else 0

        at_the_start = 1 if first == 0 else 0
        evaluations = times_due(evaluating.steps) + at_the_start if self.work.held_out else 0
        seconds = (last - first) * timings.step_seconds + evaluations * (timings.evaluation_seconds or 0)
        by_the_clock = min(int(seconds / saving.seconds), last - first) if saving.seconds else 0
        return seconds + (times_due(saving.steps) + by_the_clock) * timings.save_seconds

    def jobs(self, first: int = 0) -> int | None:
        """How many jobs the run needs from step `first` to its end. None if a step or an evaluation outlasts a job."""
        if not (self.job_seconds and self.max_steps is not None):
            return 1
        first = max(first, self.first_step)
        timings = self.timings
        room = self.job_seconds - timings.start_seconds
        if room < max(timings.step_seconds, timings.evaluation_seconds or 0):
            return None
        # The step under way at the warning signal is dropped: half of one, on average.
        return max(1, math.ceil(self.working_seconds(first, self.max_steps) / (room - timings.step_seconds / 2)))

    def hours(self, first: int = 0) -> float | None:
        """The hours from step `first` to the run's end, without time in the queue. None if its length is unknown."""
        if self.max_steps is None:
            return None
        first = max(first, self.first_step)
        if first and first >= self.max_steps:
            return 0.0
        timings = self.timings
        jobs = self.jobs(first) or 1
        requeues = (jobs - 1) * (timings.start_seconds + timings.save_seconds + timings.step_seconds / 2)
        return (timings.start_seconds + self.working_seconds(first, self.max_steps) + requeues) / 3600

    @property
    def gpu_hours(self) -> float | None:
        """The hours of the run times all the GPUs that it holds."""
        hours = self.hours()
        placement = self.work.placement
        return hours and hours * placement.nodes * placement.gpus_per_node / placement.sharers

    @property
    def warning(self) -> str | None:
        """A warning if the run cannot finish within its time limit and requeues, or else None."""
        hardware = self.work.config.hardware
        jobs = self.jobs(self.steps_done)
        timings = self.timings
        basis = "As measured" if self.measured else "By the estimate, which launch --pilot would check"
        if jobs is None:
            needed = timings.start_seconds + max(timings.step_seconds, timings.evaluation_seconds or 0)
            return (
                f"{basis}, starting and one step or evaluation take {duration(needed)}, more than a job's time limit "
                f"leaves, so the run would get nowhere. Raise hardware.time from {hardware.time}."
            )
        if jobs - 1 <= hardware.max_requeues:
            return None
        return (
            f"{basis}, the run needs {jobs - 1:,} requeues at a time limit of {hardware.time}, and would stop "
            f"unfinished after {hardware.max_requeues}. Raise hardware.time, or set hardware.max_requeues={2 * jobs}."
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "step_seconds": self.timings.step_seconds,
            "hours": self.hours(),
            "gpu_hours": self.gpu_hours,
            "source": "measured" if self.measured else "estimated",
            "hours_left": self.hours(self.steps_done),
            "jobs": None if self.max_steps is None else self.jobs(),
            "assumptions": [] if self.measured else self.speed.assumptions(),
        }

    def lines(self) -> Iterator[str]:
        """The lines of the plan's Time section."""
        timings = self.timings
        hours = self.hours()
        jobs = self.jobs()
        figures = [f"{timings.step_seconds:,.1f} s a step"] if self.work.config.trains else []
        if hours is not None:
            figures.append(f"{duration(hours * 3600)} in all")
            if self.gpu_hours:
                figures.append(f"{amount(self.gpu_hours)} GPU-hours")
        unit = "steps" if timings.steps > 1 else "step"
        source = f"measured over {timings.steps} {unit}" if self.measured else "estimated"
        yield f"{source}: {', '.join(figures)}"
        parts = {
            "a start": timings.start_seconds,
            "an evaluation": timings.evaluation_seconds,
            "a save": timings.save_seconds,
        }
        yield ", ".join(f"{duration(seconds)} {name}" for name, seconds in parts.items() if seconds)
        if self.steps_done > self.first_step and (left := self.hours(self.steps_done)):
            yield f"{duration(left * 3600)} are left after step {self.steps_done:,}"
        if jobs and jobs > 1:
            yield f"{jobs:,} jobs of {self.work.config.hardware.time}: it saves and is requeued between them"
        if not self.measured:
            yield from (f"assumes {assumption}" for assumption in self.speed.assumptions())
