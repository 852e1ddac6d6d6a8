"""Check that a planned run suits its GPUs, host, time limit and disk."""

import shutil
from pathlib import Path

from launcher import scheduler
from launcher.planning.plan import Plan
from launcher.planning.slurm.gpus import GPUS, gpu_named
from launcher.planning.slurm.placement import (
    GB,
    SLURM_ONLY,
    idle_gpus,
    is_local_to_this_node,
    possible_gpus,
    torch_architectures,
)
from rewards.errors import InputError

NEARLY_FULL = 0.95  # of a device's memory
LARGEST_MAKE = 2.2  # no variant of a GPU has more than this many times the memory of its smallest


def check_gpus(plan: Plan) -> None:
    """Check that the settings name one known kind of GPU, and that it has the run's precision."""
    hardware = plan.config.hardware
    placement = plan.placement
    precision = plan.workload.precision
    if hardware.gpu_model and not gpu_named(hardware.gpu_model):
        raise InputError(
            f"hardware.gpu_model={hardware.gpu_model} is not known. Name the nearest of {', '.join(GPUS)}."
        )
    model = gpu_named(hardware.gpu_model)
    requested = gpu_named(hardware.gpu_type)
    gpu = model or requested
    if model and requested and model.name != requested.name:
        plan.notes.warnings.append(
            f"The job asks for hardware.gpu_type={hardware.gpu_type}, but is planned for hardware.gpu_model="
            f"{hardware.gpu_model}. Change one of them."
        )
    elif gpu and (hardware.gpu_memory_gb or 0) > LARGEST_MAKE * gpu.memory_gb:
        plan.notes.warnings.append(
            f"No {gpu.name} has hardware.gpu_memory_gb={hardware.gpu_memory_gb:g}. Set it to {gpu.memory_gb}, or to "
            "what your make has."
        )
    if placement.on_gpu and not (hardware.python or hardware.wrapper):  # those may have another torch
        _check_torch_build(plan)
    if not placement.on_gpu or precision != "bfloat16":
        return
    if not placement.has_bfloat16:
        raise InputError("These GPUs have no bfloat16. Set model.dtype=auto, which is float32 on them.")
    possible = possible_gpus(hardware) if placement.executor == "slurm" else []
    if old := sorted({gpu.name for gpu in possible if gpu and not gpu.bfloat16_tflops}):
        plan.notes.blockers.append(
            f"The job may be given a {' or '.join(old)}, which has no bfloat16, and would fail there. "
            "Choose the GPU with hardware.gpu_type, or set model.dtype=float32."
        )


def _check_torch_build(plan: Plan) -> None:
    """Block the launch if the run may get a GPU for which the installed torch has no kernels."""
    built = torch_architectures()
    if not built:
        return
    possible = possible_gpus(plan.config.hardware) if plan.placement.executor == "slurm" else [plan.placement.gpu]
    for gpu in filter(None, possible):
        # A binary runs on later GPUs of its own generation, and PTX is compiled for any later GPU.
        runs = (
            number <= gpu.capability and (kind == "compute" or number // 10 == gpu.capability // 10)
            for kind, number in built
        )
        if not any(runs):
            build = "cu126" if gpu.capability < min(number for _, number in built) else "cu130"
            plan.notes.blockers.append(
                f"The run may get a {gpu.name}, for which the installed torch has no kernels (sm_{gpu.capability}). "
                "Choose another GPU with hardware.gpu_type, or install a build that has them: "
                f"pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{build}"
            )
            return


def check_host(plan: Plan) -> None:
    """Check the host memory, and that this machine can start the run locally or reach SLURM."""
    hardware = plan.config.hardware
    placement = plan.placement
    work = plan.workload
    notes = plan.notes
    if hardware.offload_optimizer and not placement.on_gpu:
        notes.warnings.append("hardware.offload_optimizer saves nothing on CPUs.")
    if placement.on_gpu and placement.host_bytes and work.host_bytes > placement.host_bytes:
        problem = (
            f"A node needs about {work.host_bytes / GB:.0f} GB of host memory and has {placement.host_bytes / GB:.0f}."
        )
        if hardware.check_memory:
            fix = "Raise hardware.memory_gb" if placement.executor == "slurm" else "Use fewer GPUs or a smaller model"
            notes.blockers.append(f"{problem} {fix}. To start it anyway, set hardware.check_memory=false.")
        else:
            notes.warnings.append(f"{problem} Saving or resuming may run out.")
    if cause := idle_gpus(hardware, placement):
        notes.blockers.append(f"{cause} Install a CUDA build, or to train on CPUs, set hardware.gpus_per_node=0.")
    if placement.executor == "local":
        hardware.wrapper_words(local=True)
        if hardware.python and not (hardware.wrapper or shutil.which(hardware.python)):
            raise InputError(f"hardware.python={hardware.python} cannot be run here. Correct it, or set it to null.")
        if unused := [f"hardware.{name}" for name in SLURM_ONLY if getattr(hardware, name)]:
            notes.warnings.append(
                f"This run is local, so it ignores {', '.join(unused)}. To submit it, set hardware=slurm."
            )
        return
    if scheduler.ping() != "up":
        notes.blockers.append(
            f"SLURM does not answer here ({scheduler.last_doubt}). Launch from a login node on which scontrol ping "
            "works, or to train on this machine, set hardware=local."
        )
    if placement.on_gpu and placement.device_bytes is None:
        notes.warnings.append(
            f"Each GPU needs about {work.total / GB:.0f} GB. Set hardware.gpu_memory_gb to have that checked, "
            "and batches sized to the card."
        )
    is_a_workstation = scheduler.ping() == "up" and scheduler.is_all_on_this_machine()
    if is_local_to_this_node(Path(plan.config.runs_dir)) and not is_a_workstation:
        notes.blockers.append(
            f"runs_dir={plan.config.runs_dir} is in this machine's own temporary folder, which the cluster's nodes "
            "do not see. Set runs_dir to a folder on a shared file system."
        )


def check_forecast(plan: Plan) -> None:
    """Warn of a run that would not finish within its jobs' time limits, or whose measured memory nearly fills a GPU.

    If measured timings show that it makes no progress within one job's time limit, its launch is blocked.
    """
    forecast = plan.forecast
    device = plan.placement.device_bytes
    gets_nowhere = forecast.measured and forecast.jobs(forecast.steps_done) is None
    if warning := forecast.warning:
        messages = plan.notes.blockers if gets_nowhere else plan.notes.warnings
        messages.append(warning)
    measured = forecast.measured_gb
    if device and measured and measured * GB > NEARLY_FULL * device:
        plan.notes.warnings.append(
            f"The run has been measured at {measured:.1f} of {device / GB:.0f} GB, so a longer batch may not fit. "
            f"Set train.micro_batch_tokens below {plan.workload.micro_batch_tokens}."
        )


def check_disk(plan: Plan) -> None:
    """Block the run's launch, with a note in the plan, if its checkpoints cannot fit on the disk.

    Logged completions only cause a warning, since their length is not known in advance.
    """
    disk = plan.workload.host_and_disk
    own = plan.run.folder.glob("checkpoint-*/**/*") if plan.run else ()
    shortage = f"{plan.config.runs_dir} has {plan.free_disk / GB:.1f} GB free"
    saves = plan.most_saves if plan.config.trains else 0
    all_written = saves * disk.checkpoint_bytes + disk.model_file_bytes + sum(disk.merged_bytes)
    needed = min(disk.disk_bytes, all_written)
    if needed > plan.free_disk and needed > plan.free_disk + sum(file.stat().st_size for file in own):
        fewer = ", or lower train.save_total_limit" if min(saves, plan.config.train.newest_checkpoints) > 1 else ""
        plan.notes.blockers.append(
            f"{shortage}, and the run's checkpoints and models take {needed / GB:.1f}. Set runs_dir{fewer}."
        )
    elif plan.disk_bytes > plan.free_disk:
        plan.notes.warnings.append(
            f"{shortage}. Checkpoints may take {disk.disk_bytes / GB:.1f}, and logged completions "
            f"{plan.logged_bytes / GB:.1f}. Lower train.save_total_limit or train.log_prompts."
        )
