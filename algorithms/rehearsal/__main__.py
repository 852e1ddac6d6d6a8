"""Rehearse the job whose pickled `Order` is in a folder, and write the result, or why there is none, beside it.

The product's own loop takes its first steps, with completions that fill a micro-batch to its last token, and saves. It
is then started again, resumes, takes a step with completions of full length, evaluates and ends.

One process plays the two ranks that need the most. It is rank 0, which writes the model, but it has the last rank's
slice under ZeRO, whose gradients arrive while all activations are still held.
"""

import contextlib
import os
import pickle
import sys
import traceback
from pathlib import Path

from algorithms import runners
from algorithms.config.job import Job
from algorithms.rehearsal.decoding import DecodingMeter
from algorithms.rehearsal.inputs import rehearsed_job, with_full_micro_batches
from algorithms.rehearsal.libraries import patch_libraries
from algorithms.rehearsal.meta_gpu import META, MetaGpu
from algorithms.rehearsal.records import ANSWER, ORDER, Order, RehearsalResult
from algorithms.rehearsal.stand_ins import PHASES_OF_A_STEP, EchoingContext, MeasuringControl, rehearsed_parts
from algorithms.rehearsal.traffic import Traffic
from algorithms.system.control import Stopped
from algorithms.training import resharding
from rewards.errors import RunError, describe


def rehearse(order: Order, folder: Path) -> RehearsalResult:
    """Run a few training steps on a simulated GPU, and return the memory, host syncs and traffic that it counted.

    The GPU is torch's meta device, whose tensors have shapes and no data. The job's files go in `folder`.
    """
    job = rehearsed_job(order, folder)
    gpu = MetaGpu()
    meter = DecodingMeter(gpu)
    ranks = EchoingContext(0, order.ranks, META, gpu=gpu)
    patch_libraries(gpu, order.ranks, order.device_bytes)

    def train(job: Job, pause_at: int | None) -> None:
        with gpu:
            runners.run(job, ranks, MeasuringControl(pause_at=pause_at, gpu=gpu), rehearsed_parts(meter, order))

    with contextlib.suppress(Stopped):
        train(with_full_micro_batches(job, order), job.sizes.max_steps - 1)
    for shard in list(job.folder.glob(f"checkpoint-*/**/{resharding.ZERO_FOLDER}/*")):
        for rank in range(order.ranks):
            resharding.zero_shard(shard.parent.parent, rank, True).touch()
    gpu.forget_tensors()
    gpu.syncs.clear()
    gpu.traffic = Traffic()
    meter.per_token = None
    train(job, None)
    in_a_step = set(PHASES_OF_A_STEP.values())
    syncs = {phase: count for phase, count in gpu.syncs.items() if phase in in_a_step and count}
    return RehearsalResult(gpu.peaks, syncs, gpu.traffic.total(in_a_step), meter.per_token, meter.later_captures)


def main(folder: Path) -> None:
    order: Order = pickle.loads((folder / ORDER).read_bytes())
    os.environ |= {"RANK": str(order.ranks - 1), "LOCAL_RANK": "0", "WORLD_SIZE": str(order.ranks)}
    answer: RehearsalResult | str
    try:
        answer = rehearse(order, folder)
    except Exception as error:
        traceback.print_exc()
        answer = str(error) if isinstance(error, RunError) else f"{describe(error):.300}, in {_place_of(error)}"
    (folder / ANSWER).write_bytes(pickle.dumps(answer))


def _place_of(error: Exception) -> str:
    """The file and line of the error's innermost frame outside torch and the `rehearsal` package."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not {"torch", "rehearsal"} & set(Path(frame.filename).parts)]
    frame = (theirs or frames)[-1]
    return f"{Path(frame.filename).name} line {frame.lineno}"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # the fake process group has nothing to shut down
