"""`launch --help`: a one-screen overview or, given a word, the options and settings that match it."""

import difflib
import json
import textwrap
from argparse import Namespace

from algorithms.config.eval_sets import EvalSet
from launcher.commands.arguments import COMMANDS, build_parser
from launcher.config.composition import Composer
from launcher.config.precedence import prefer_typed_options
from launcher.config.schema import ALGO_SCHEMAS, GROUPS, to_plain
from launcher.config.settings import Setting, settings_of
from launcher.terminal import paragraph, say
from rewards.errors import InputError

EVERYTHING = "all"
FLAGS = "options"
OVERVIEW = f"""\
RL post-training of language models, here or on SLURM.

  launch [OVERRIDES]               Plan a run, then run it here or submit it.
  launch -m a=1,2 b=x,y            Sweep. --points FILE sweeps a list of points.
  launch --from RUN [OVERRIDES]    Start from a run's or a bundle's settings.
{{commands}}

Choose options as model=qwen7b, and settings as train.max_steps=100.
Groups: {" ".join(GROUPS)}

  launch --help WORD               Options or settings, by any word. Try train, or {EVERYTHING}.
  launch --help {FLAGS}            Flags such as --wait, --pilot and --fresh.
  launch COMMAND --help            A command's flags."""


def show_help(args: Namespace) -> int:
    """Print the overview, the flags or the matching settings, as the words ask, and return the exit code."""
    overrides = [word for word in args.words if "=" in word or word.startswith("~")]
    words = [word for word in args.words if word not in overrides]
    if not (args.words or args.config_dir):
        lines = (f"  launch {f'{name} {takes}':<26}{does}" for name, (takes, does) in COMMANDS.items())
        say(OVERVIEW.format(commands="\n".join(lines)))
    elif words == [FLAGS]:
        say(build_parser("").format_help())
    else:
        _show_settings(Composer(args.config_dir), overrides, " ".join(words) or EVERYTHING)
    return 0


def _show_settings(composer: Composer, overrides: list[str], word: str) -> None:
    """Print the options of a group, the settings of a section, or else the settings that mention `word`.

    The values shown are those of the demo config, with the overrides applied.
    """
    lines = [override.input_line or "" for override in composer.parse(overrides)]
    composed = composer.compose(lines)
    prefer_typed_options(composer, composed, lines)
    settings = list(settings_of(composer.finish(composed, check=bool(lines))))
    settings += settings_of(EvalSet(), "eval.sets.NAME.")
    groups = [group for group in GROUPS if word in (group, EVERYTHING)]
    found = settings if word == EVERYTHING else [one for one in settings if one.key.startswith(f"{word}.")]
    owners: dict[str, str] = {}  # for a setting that the chosen algorithm lacks, an algorithm that has it
    if not (found or groups):
        known = {one.key for one in settings}
        for name, schema in ALGO_SCHEMAS.items():
            others = [one for one in settings_of(schema(), "algo.") if one.key not in known | owners.keys()]
            settings += others
            owners |= dict.fromkeys((one.key for one in others), name)
        found = [one for one in settings if _mentions(one, word)]
    if not (found or groups):
        names = {part for one in settings for part in one.key.split(".")}
        sections = dict.fromkeys(one.key.partition(".")[0] for one in settings if "." in one.key)
        nearest = difflib.get_close_matches(word, names) or sections
        raise InputError(f"No setting mentions {word}. Try {', '.join(nearest)}.")
    for group in groups:
        say(paragraph(", ".join(composer.options(group)), f"{group}= ") + "\n")
    for one in found:
        value = textwrap.shorten(json.dumps(to_plain(one.value)), 90)
        say(f"  {one.key}={value}" + (f"  (with algo={owners[one.key]})" if one.key in owners else ""))
        say(paragraph(one.description, " " * 6))


def _mentions(setting: Setting, phrase: str) -> bool:
    """Whether every word of the phrase occurs in the setting's key or description, ignoring case."""
    text = f"{setting.key} {setting.key.replace('_', ' ')} {setting.description}".casefold()
    return all(word in text for word in phrase.casefold().split())
