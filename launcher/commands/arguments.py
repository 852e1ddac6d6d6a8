"""The commands and flags of `launch`, and their parser."""

import argparse
from typing import Any, NoReturn

from rewards.errors import InputError, suggest

COMMANDS = {  # by name: the arguments in the usage line, and the description
    "plan": ("[-m] [OVERRIDES]", "Check a run and explain it. Starts nothing."),
    "doctor": ("[OVERRIDES]", "Check the compute nodes with one short job."),
    "status": ("[RUN...]", "Show runs and sweeps."),
    "logs": ("RUN", "Print a run's log, and why it failed."),
    "cancel": ("RUN...", "Stop runs. Each saves its last finished step."),
    "resume": ("RUN... [OVERRIDES]", "Go on with runs, on other hardware or for longer."),
    "branch": ("RUN [OVERRIDES]", "Go on from a run's checkpoint as a new run."),
    "show": ("RUN", "Read a run's best or worst completions."),
    "compare": ("[PATH...]", "Rank and diagnose runs, or write a table of them."),
    "plot": ("[PATH...]", "Write a figure as PDF, SVG or PNG."),
    "report": ("[PATH...]", "Write curves and completions as one HTML file."),
    "eval": ("[RUN...] [OVERRIDES]", "Evaluate runs' models, or a base model."),
    "chat": ("RUN [OVERRIDES]", "Talk to a run's model."),
    "export": ("RUN", "Write a run's model as plain safetensors."),
    "bundle": ("RUN", "Pack a run, for --from to repeat elsewhere."),
    "clean": ("[RUN...]", "Show which checkpoints can go, or delete them."),
    "sync": ("RUN...", "Upload what W&B logged offline."),
    "import": ("FILE", "Turn a TRL or verl config into an experiment."),
    "score": ("[RUN] [OVERRIDES]", "Try a reward on a run's or a file's answers."),
    "completion": ("SHELL", "Print the completion script for bash, zsh or fish."),
}
# For each option's flags: the commands that take it ("" is plain `launch`), and the keyword arguments of
# `add_argument`. An option that has only `help` is a boolean switch.
OPTIONS: dict[tuple[str, ...], tuple[tuple[str, ...], dict[str, Any]]] = {
    ("-m", "--multirun"): (("", "plan", "branch"), {"help": "sweep: a run for each combination of values"}),
    ("--points",): (("", "plan", "branch"), {"help": "sweep the named points of this YAML file", "metavar": "FILE"}),
    ("--from",): (
        ("", "plan"),
        {"help": "start from the settings of this run or bundle", "metavar": "RUN", "dest": "origin"},
    ),
    ("--wait",): (("", "resume", "eval", "branch"), {"help": "wait for submitted jobs, and exit with their result"}),
    ("--plan",): (("branch",), {"help": "only check and explain it"}),
    ("--pilot",): (("", "branch"), {"help": "take a few steps to measure time and memory, then stop"}),
    ("--rehearse",): (("plan",), {"help": "run the GPU job's steps at full size without a GPU, to check its memory"}),
    ("--fresh",): (("", "eval", "branch"), {"help": "start a new run even if this one exists; the old one is kept"}),
    ("--new-code",): (("", "resume", "branch"), {"help": "resume with today's code instead of the run's snapshot"}),
    ("--json",): (
        ("plan", "doctor", "status", "compare", "score", "eval", "import", "branch"),
        {"help": "print strict JSON and nothing else"},
    ),
    ("--csv",): (("compare",), {"help": "print CSV, a line for each run"}),
    ("--by",): (("compare", "report"), {"help": "a metric, or a sum such as 'eval_reward - 0.1*kl'", "metavar": "SUM"}),
    ("--baseline",): (
        ("compare",),
        {"help": "give each row's difference from this run and its seeds", "metavar": "RUN"},
    ),
    ("--metrics",): (("compare", "plot"), {"help": "a table's columns or a figure's panels", "metavar": "A,B"}),
    ("-x", "--against"): (
        ("plot",),
        {
            "help": "the x axis (default steps)",
            "choices": ["steps", "tokens", "hours", "gpu-hours"],
            "default": "steps",
        },
    ),
    ("--best",): (("show",), {"help": "the completions with the highest rewards"}),
    ("--worst",): (("show",), {"help": "the completions with the lowest rewards"}),
    ("--prompt",): (("show",), {"help": "one prompt over time: a part of its text, or its source", "metavar": "TEXT"}),
    ("--step",): (("show", "score"), {"help": "only this step", "type": int, "metavar": "N"}),
    ("--abandoned",): (
        ("show",),
        {"help": "read the steps that the run's Nth roll-back gave up", "type": int, "metavar": "N"},
    ),
    ("--held-out",): (("show", "score"), {"help": "read the evaluations' completions"}),
    ("--set",): (("show",), {"help": "read those of this one of eval.sets", "metavar": "NAME"}),
    ("-n", "--count"): (
        ("show", "score"),
        {"help": "how many to show (default 5)", "type": int, "default": 5, "metavar": "N"},
    ),
    ("--yes",): (("clean",), {"help": "delete them; without this, nothing is"}),
    ("--watch",): (("status",), {"help": "show curves and the GPUs' use, until no run is queued or running"}),
    ("-f", "--follow"): (("logs",), {"help": "keep printing until the run ends"}),
    ("--rank",): (("logs",), {"help": "whose log (default 0)", "type": int, "default": 0}),
    ("-cd", "--config-dir"): (
        ("", "plan", "doctor", "resume", "score", "eval", "chat", "branch"),
        {"help": "a folder of your own options", "metavar": "DIR"},
    ),
    ("--checkpoint",): (
        ("eval", "export", "chat", "branch"),
        {"help": "best, healthy, last, final or a step; for eval also all", "metavar": "WHICH"},
    ),
    ("--merge",): (("export",), {"help": "merge adapters into their base"}),
    ("--dtype",): (
        ("export",),
        {"help": "of merged weights (default float32, which loses nothing)", "choices": ["float32", "bfloat16"]},
    ),
    ("-o", "--output"): (
        ("compare", "plot", "report", "export", "import", "bundle"),
        {"help": "where to write it", "metavar": "PATH"},
    ),
    ("--gpus",): (("import",), {"help": "how many GPUs trained in the original run", "type": int, "metavar": "N"}),
    ("--trl",): (("import",), {"help": "the TRL version that it was written for", "metavar": "VERSION"}),
    ("--force",): (
        ("import", "export", "bundle"),
        {"help": "import: replace the output; export: push to a public or filled repo; bundle: keep private paths"},
    ),
    ("--weights",): (("bundle",), {"help": "add the trained model, and any large local model that the run needs"}),
    ("--push",): (("export",), {"help": "also upload it to this Hub repository", "metavar": "USER/NAME"}),
    ("-c", "--cfg"): (("",), {"help": "print the composed config and exit", "choices": ["job", "hydra", "all"]}),
    ("--resolve",): (("",), {"help": "with --cfg: resolve interpolations"}),
    ("-p", "--package"): (("",), {"help": "with --cfg: print only this part", "metavar": "KEY"}),
}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError instead of exiting, with advice about an unknown flag."""

    def error(self, message: str) -> NoReturn:
        flags = [flag for action in self._actions for flag in action.option_strings]
        unknown = message.partition("unrecognized arguments: ")[2].split()
        owners = next((owners for names, (owners, _) in OPTIONS.items() if unknown and unknown[0] in names), ())
        if owners:
            advice = f"It is an option of {', '.join(f'launch {owner}'.strip() for owner in owners)}."
        elif unknown:
            advice = suggest(unknown[0], flags)
        else:
            advice = ""
        raise InputError(f"{self.prog}: {message}. {advice}".strip())


def build_parser(command: str) -> Parser:
    """Build the parser of one command, or of plain `launch` if `command` is empty."""
    arguments, description = COMMANDS.get(command, ("[-m] [OVERRIDES]", "Plan a run, then run it here or submit it."))
    parser = Parser(
        f"launch {command}".strip(),
        usage=f"%(prog)s [options] {arguments} [runs_dir=DIR]",
        description=description,
        add_help=bool(command),
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    if not command:
        parser.add_argument("-h", "--help", action="store_true", help="show the commands, or with a word the settings")
        parser.add_argument("--version", action="store_true", help="print the version")
    for flags, (commands, settings) in OPTIONS.items():
        if command in commands:
            parser.add_argument(*flags, **(settings if len(settings) > 1 else settings | {"action": "store_true"}))
    return parser
