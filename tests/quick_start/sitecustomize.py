"""On the path of every process that the tests start.

Each import of transformers reads three thousand source files to list their names. That is a quarter of a tiny run's
time, and the suite starts over a hundred ranks. Here the first process lists them for all.
"""

import hashlib
import os
import pickle
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def remembering(define):
    def define_once(module_path, prefix=None):
        name = hashlib.sha256(f"{module_path} {prefix}".encode()).hexdigest()
        file = Path(os.environ["RL_LAUNCH_TEST_SCANS"], name)
        if not file.exists():
            scratch = file.with_suffix(f".{os.getpid()}")
            scratch.write_bytes(pickle.dumps(define(module_path, prefix)))
            scratch.replace(file)
        return pickle.loads(file.read_bytes())

    return define_once


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_wrap(module):
            run(module)
            module.define_import_structure = remembering(module.define_import_structure)

        spec.loader.exec_module = run_and_wrap
        return spec


sys.meta_path.insert(0, Finder())
