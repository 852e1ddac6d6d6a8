"""Import the large libraries quickly."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator
from unittest import mock


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """A block without garbage collection, after which the collector ignores all objects that exist.

    Importing makes millions of objects that all stay, and looking through them again and again takes seconds.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
        gc.enable()


@contextlib.contextmanager
def peft_without_bitsandbytes() -> Iterator[None]:
    """A block in which PEFT adapts plain layers without importing bitsandbytes, which takes two seconds."""
    absent = {name: lambda: False for name in ("is_bnb_available", "is_bnb_4bit_available")}
    with mock.patch.multiple("peft.tuners.lora.model", **absent):  # type: ignore[call-overload]
        yield
