"""Assign the KV cache's slots to prompts and its seats to rows. Those that find none free wait in a queue."""

import collections
import math
from collections.abc import Iterator, Sequence

from algorithms.engines.builtin.request import Request
from algorithms.model_input import Ids, ModelInput


class Occupant:
    """One episode's sequence in a continuous batch, with its tokens and its place in the KV cache.

    All the tokens that it had on joining the batch count as its prompt.
    """

    def __init__(self, request: Request, index: int, *, keeps_seat: bool) -> None:
        """Make a sequence of the batch from `request`, which is number `index` among the batch's requests.

        With `keeps_seat`, it reserves KV cache for the episode's later turns too.
        """
        self.request = request  # its current turn, or between turns its last
        self.index = index  # among the requests that the batch began with
        self.prompt = request.so_far
        self.tokens = [self.prompt.tokens[-1]]  # those that belong in its seat. Its first step reads the prompt's last
        self.cached = 0  # how many of `tokens` are in its seat
        self.shift = 0  # its next token's position less that token's index, which images may make negative
        self.start = request.position  # the episode's completion tokens before those of its seat
        self.room = (keeps_seat and request.sampling.episode_room) or request.room  # the most tokens that it may gain
        self.is_between_turns = False  # it keeps its seat while its environment answers
        self.number = 0  # its place in the queue
        self.slot = 0
        self.member = 0  # its place among the rows of its slot

    @property
    def prefix(self) -> int:
        """How many prompt tokens the sequence reads from the shared part of the KV cache: all but the last."""
        return len(self.prompt) - 1

    def continue_with(self, request: Request) -> bool:
        """Take `request` as the episode's next turn, keeping the KV cache, and return whether that was possible.

        Its input must extend the last turn, it must fit the cache reserved for the episode, and it must sample alike.
        """
        context = self.request.so_far
        observation = request.model_input.tokens[len(context) :]
        gained = len(self.tokens) - 1 + len(observation)
        fits = gained + request.room <= self.room and request.position == self.start + gained
        if not (fits and request.model_input.extends(context) and request.can_share_a_batch_with(self.request)):
            return False
        self.tokens += observation
        self.request = request
        return True


class Seating:
    """Assigns places in the KV cache to a continuous batch's prompts and sequences, and queues those that must wait.

    A "slot" holds one prompt for the sequences that share it. A "seat" holds the own tokens of one sequence (row).
    """

    def __init__(self, rows: Sequence[Occupant], width: int, *, fixed: bool) -> None:
        """Queue the sequences `rows`, grouped by prompt, for a batch that decodes at most `width` at once.

        With `fixed`, the places of a sequence and its prompt in the KV cache follow from its place in the queue, and
        not from which are free first.
        """
        by_prompt: dict[Ids, list[Occupant]] = collections.defaultdict(list)
        for row in rows:
            by_prompt[row.prompt.tokens].append(row)
        self.fixed = fixed
        width = min(width, len(rows))
        # A prompt with far more rows than the others takes several slots, or the grid of queries would be mostly empty.
        usual = math.ceil(len(rows) / len(by_prompt))
        self.rows_per_slot = size = min(width, 2 * usual, max(map(len, by_prompt.values())))
        # Sorted, so that each prompt follows the one with which it has the longest prefix in common.
        alike = [by_prompt[key] for key in sorted(by_prompt)]
        groups = [members[at : at + size] for members in alike for at in range(0, len(members), size)]
        self.rows = [row for group in groups for row in group]
        for number, row in enumerate(self.rows):
            row.number = number
        # Twice what a full batch needs, since a slot is held until the last of its rows ends.
        slots = min(len(groups), width, 2 * math.ceil(width * len(groups) / len(rows)))
        self.unfinished = [0] * slots  # how many rows still use each slot
        self.seats: list[Occupant | None] = [None] * width
        self._groups = collections.deque(enumerate(groups))  # those that have no slot yet
        self._standing: list[Occupant] = []  # rows that have a slot, and no seat yet

    @property
    def has_queue(self) -> bool:
        return bool(self._groups or self._standing)

    @property
    def seated(self) -> dict[int, Occupant]:
        return {seat: row for seat, row in enumerate(self.seats) if row}

    def fill_slots(self) -> Iterator[tuple[int, ModelInput]]:
        """Give the next queued prompts free slots (places in the KV cache that a prompt's completions share).

        Yields each slot's index with its prompt, for the caller to prefill. Unless places are fixed, this waits until
        the batch would run out of sequences, so that one pass can read many prompts.
        """
        if not self.fixed and len(self._standing) >= self.seats.count(None):
            return
        while self._groups and 0 in self.unfinished:
            number, rows = self._groups[0]
            slot = number % len(self.unfinished) if self.fixed else self.unfinished.index(0)
            if self.unfinished[slot]:
                return
            self._groups.popleft()
            self.unfinished[slot] = len(rows)
            for member, row in enumerate(rows):
                row.slot, row.member = slot, member
            self._standing += rows
            yield slot, rows[0].prompt

    def fill_seats(self) -> Iterator[tuple[int, Occupant]]:
        """Admit waiting sequences whose prompts are cached to free places in the batch, and yield (index, sequence)."""
        for row in list(self._standing):
            if None not in self.seats:
                return
            seat = row.number % len(self.seats) if self.fixed else self.seats.index(None)
            if self.seats[seat] is None:
                self.seats[seat] = row
                self._standing.remove(row)
                yield seat, row

    def close_gaps(self) -> dict[int, int]:
        """Move the batch's last sequences to empty places before them, so that a decoding step can be narrower.

        Returns {old index: new index}, for the caller to move their KV cache.
        """
        if self.fixed:
            return {}
        seated = self.seated
        gaps = [seat for seat in range(len(seated)) if seat not in seated]
        moves = dict(zip(reversed(seated), gaps, strict=False))
        for old, new in moves.items():
            self.seats[old] = None
            self.seats[new] = seated[old]
        return moves

    def release(self, seat: int) -> None:
        """Remove the sequence at batch index `seat`. Its prompt's KV cache is freed too, once no sequence needs it."""
        row = self.seats[seat]
        self.seats[seat] = None
        if row:
            self.unfinished[row.slot] -= 1
