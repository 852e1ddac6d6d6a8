"""Import the libraries once in a pack's process, so that each rank that it forks has them already."""

import contextlib
import ctypes
import importlib
import os

from algorithms.system.importing import importing_libraries
from launcher.execution.environment import prepare_for_imports
from launcher.execution.worker import import_the_trainer

WITHOUT_CUDA = ("torch", "transformers.modeling_utils", "peft")
"""The libraries that a pack on GPUs imports. Others, such as DeepSpeed and bitsandbytes, start CUDA as they load."""
ON_FIRST_USE = ("algorithms.loop", "algorithms.training.zero", "peft.tuners.lora.bnb", "trl.kernels")
"""What a rank on CPUs would otherwise import later."""
_CUDA_ERROR_NOT_INITIALIZED = 3


def preload(*, on_gpu: bool) -> bool:
    """Import what ranks need, and return whether they can be forks of this process."""
    prepare_for_imports(on_gpu=on_gpu)
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # torch then counts GPUs without starting CUDA
    if not on_gpu:
        import_the_trainer()
    with importing_libraries():
        for name in WITHOUT_CUDA if on_gpu else ON_FIRST_USE:
            with contextlib.suppress(Exception):  # a rank that needs it reports why
                importlib.import_module(name)
    return not (on_gpu and has_started_cuda())


def has_started_cuda() -> bool:
    """Whether this process has started NVIDIA's driver. A fork could then use no GPU, and choose none of its own."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
