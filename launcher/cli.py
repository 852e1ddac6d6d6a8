"""The command line. It imports only the command that was asked for, so the light ones answer at once."""

import atexit
import contextlib
import errno
import importlib
import io
import keyword
import os
import sys
from typing import NoReturn

from launcher.commands.arguments import COMMANDS, OPTIONS, build_parser
from launcher.terminal import warn
from rewards import debugging
from rewards.disk_cache import cache_dir
from rewards.errors import InputError, RunError, suggest


def run_command(argv: list[str]) -> int:
    """Find the command among these words, run it, and return its exit code."""
    # The command may follow options, as in `launch --config-dir DIR plan`.
    takes_value = {flag for flags, (_, settings) in OPTIONS.items() if len(settings) > 1 for flag in flags}
    positions = (
        i for i, word in enumerate(argv) if not word.startswith("-") and not (i and argv[i - 1] in takes_value)
    )
    first = next((i for i in positions if "=" not in argv[i] and not argv[i].startswith("~")), None)
    command = "" if first is None else argv[first]
    if first and argv[first - 1] in ("-h", "--help") and (command not in COMMANDS or command == "eval"):
        first, command = None, ""  # a word to look up among the settings
    if first is not None:
        if command not in COMMANDS:
            raise InputError(f"{command} is neither a command nor key=value. {suggest(command, COMMANDS)}")
        argv = argv[:first] + argv[first + 1 :]
    args = build_parser(command).parse_intermixed_args(argv)
    if not command:
        command = "describe" if args.help or args.version or args.cfg else "launch"
    module = f"{command}_" if keyword.iskeyword(command) else command
    code: int = importlib.import_module(f"launcher.commands.{module}").main(args)
    return code


def _skip_the_teardown(exit_codes: list[int]) -> None:
    """End the process with the command's exit code, if it has one. Python takes two seconds to free torch's objects."""
    for code in exit_codes:
        with contextlib.suppress(OSError):  # Python's own exit reports it
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)


def main(argv: list[str] | None = None) -> NoReturn:
    """The `launch` program: run a command, and turn each expected error into a message and an exit code."""
    exit_codes: list[int] = []
    if argv is None:
        atexit.register(_skip_the_teardown, exit_codes)  # first, so that it runs after all other exit handlers
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a login node's locale may be plain ASCII
        sys.stdout.reconfigure(encoding="utf-8")
    debugging.debug_on(sys.stdin, sys.stderr)  # the plan tries a user's code in this process
    if "_ARGCOMPLETE" in os.environ:  # Tab was pressed
        from launcher.commands.completion import complete

        complete()
    try:
        code = run_command(sys.argv[1:] if argv is None else argv)
    except (InputError, RunError) as error:
        warn(f"error: {error}")
        code = 2 if isinstance(error, InputError) else 1
    except RuntimeError as error:
        if "home directory" not in str(error):
            raise
        warn("error: A path starts with ~ and the name of no known user. Check it, or write it in full.")
        code = 2
    except KeyboardInterrupt:
        warn("Interrupted. Jobs that were submitted go on.")
        code = 130
    except BrokenPipeError:  # launch status | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 0
    except OSError as error:
        room = f"Make room. Runs go to runs_dir, and caches to {cache_dir()} unless RL_LAUNCH_CACHE is set."
        hint = room if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path."
        warn(f"error: {error}. {hint}")
        code = 2
    exit_codes.append(code)
    sys.exit(code)


if __name__ == "__main__":
    main()
