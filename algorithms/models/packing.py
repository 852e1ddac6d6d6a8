"""Pack prompts and completions into one row of tokens, in which a prefix that several share occurs once.

The row is a prefix tree, written out one segment after another:

    system prompt | question A | completion A1 | completion A2 | question B | first turn | rest of B1 | rest of B2

Only attention and recurrent layers look beyond one token. A token sees its segment's ancestors and to what precedes it
in its own segment, so the gradients of all completions meet in the one copy of their prefix.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from algorithms.model_input import Ids
from algorithms.models.pairs import Pair

Path = tuple[int, ...]  # the numbers of a segment's ancestors, from the root down, and then its own

SHORTEST_SHARED = 16  # tokens that are worth a segment of their own
KEYS_PER_TOKEN = 8  # a segment copies its ancestors' keys, and a token's activations outweigh about this many


@dataclass
class PackedRow:
    """Prompts and completions packed into one token sequence, so that shared prefixes are computed once.

    They form a prefix tree, whose nodes (`segments`) are written out one after another.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[range] = field(default_factory=list)  # of `tokens`
    paths: list[Path] = field(default_factory=list)  # of each segment
    pair_paths: list[Path] = field(default_factory=list)  # the segments that spell each pair
    scored: list[int] = field(default_factory=list)  # the tokens whose hidden states predict the completions, in order

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "PackedRow":
        """Pack pairs of a prompt and a completion. Equal prompts are always shared, and other prefixes if that pays."""
        branches: dict[Ids, set[Ids]] = {}  # by their prefix
        halves = []
        for pair in pairs:
            # The prompt's last token opens each branch, so that a branch has one position per token to predict.
            prompt = pair.prompt.tokens
            prefix = prompt[:-1]
            branch = (prompt[-1], *pair.completion[:-1])
            branches.setdefault(prefix, set()).add(branch)
            halves.append((prefix, branch))
        row = cls()
        trunks = row._add_tree(branches, ())
        paths = {prefix: row._add_tree(branches[prefix], trunk) for prefix, trunk in trunks.items()}
        for prefix, branch in halves:
            row.pair_paths.append(paths[prefix][branch])
            for segment in paths[prefix][branch][len(trunks[prefix]) :]:
                row.scored += row.segments[segment]
        return row

    def _add_tree(self, texts: Iterable[Ids], root: Path) -> dict[Ids, Path]:
        """Add token sequences to the prefix tree below the node that `root` leads to, and return the path of each.

        A path lists the numbers of the nodes, from the top of the tree down, whose tokens make up a sequence.
        """
        depth = sum(len(self.segments[segment]) for segment in root)
        found = {}
        pending = [(sorted(texts), 0, root)]  # sequences whose first so many tokens the path spells
        while pending:
            members, start, parent = pending.pop()
            opening = slice(start, start + max(SHORTEST_SHARED, (depth + start) // KEYS_PER_TOKEN))
            for _, run in itertools.groupby(members, key=lambda text: text[opening]):
                alike = list(run)
                end = common_length(alike[0], alike[-1])
                path = self._add_segment(alike[0][start:end], depth + start, parent)
                if len(alike) == 1:
                    found[alike[0]] = path
                else:
                    pending.append((alike, end, path))
        return found

    def _add_segment(self, tokens: Ids, position: int, parent: Path) -> Path:
        if not tokens:
            return parent
        self.paths.append((*parent, len(self.segments)))
        self.segments.append(range(len(self.tokens), len(self.tokens) + len(tokens)))
        self.tokens += tokens
        self.positions += range(position, position + len(tokens))
        return self.paths[-1]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest prefix that two sequences have in common."""
    differences = (at for at, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differences, min(len(first), len(second)))
