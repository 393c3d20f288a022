"""Coin-flip problems as tokens, with the target output of each method."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tokenmixers.experiments.tasks.coinflip.settings import MAX_OPERATIONS, MAX_TRAINING_OPERATIONS

_OPENING = "the coin is heads ."
_QUESTION = "which side is up now ? answer :"  # A chunk long, since a thought affects only the next chunk.
WORDS = [
    *dict.fromkeys(f"heads tails EOS so flips doesn't . {_OPENING} {_QUESTION}".split()),
    *(f"P{number}" for number in range(MAX_OPERATIONS)),
]
HEADS, TAILS, EOS, SO, _FLIPS, _DOES_NOT, _STOP = range(7)  # Thoughts use the first three alone.
_PEOPLE = range(len(WORDS) - MAX_OPERATIONS, len(WORDS))
_OPENING_TOKENS, _QUESTION_TOKENS = ([*map(WORDS.index, text.split())] for text in (_OPENING, _QUESTION))
MAX_PROMPT_LENGTH = len(_OPENING_TOKENS) + 3 * MAX_OPERATIONS + len(_QUESTION_TOKENS)


def decode_tokens(tokens: Sequence[int]) -> list[str]:
    return [WORDS[token] for token in tokens]


def _compute_side(flips: int) -> int:
    return TAILS if flips % 2 else HEADS


@dataclass(frozen=True)
class Problem:
    """An operation is one person, who flips or does not. Names are unique, so they give a chain its position."""

    people: Sequence[int]
    flips: Sequence[bool]

    @classmethod
    def from_generator(cls, operations: int, generator: random.Random) -> "Problem":
        return cls(generator.sample(_PEOPLE, operations), [generator.random() < 0.5 for _ in range(operations)])

    @property
    def answer(self) -> int:
        return _compute_side(sum(self.flips))

    @property
    def prompt(self) -> list[int]:
        """Both operations take three tokens. Otherwise the parity of the length would reveal the answer."""
        return [*_OPENING_TOKENS, *self._encode_operations([_STOP] * len(self.flips)), *_QUESTION_TOKENS]

    @property
    def chain(self) -> list[int]:
        """Each operation with the side that is up after it, then "so" and the answer."""
        return [*self._encode_operations([*map(_compute_side, accumulate(self.flips))]), SO, self.answer]

    def compute_thoughts(self, chunk_size: int) -> list[int]:
        """The side that is up at the end of each whole chunk of the prompt."""
        prompt = self.prompt
        return [_compute_side(prompt[:end].count(_FLIPS)) for end in range(chunk_size, len(prompt) + 1, chunk_size)]

    def _encode_operations(self, endings: Sequence[int]) -> list[int]:
        verbs = [_FLIPS if flips else _DOES_NOT for flips in self.flips]
        return [token for operation in zip(self.people, verbs, endings, strict=True) for token in operation]


def sample_training_problems(seed: int, step: int, count: int) -> list[Problem]:
    generator = random.Random(f"training {seed} {step}")
    return [Problem.from_generator(generator.randint(1, MAX_TRAINING_OPERATIONS), generator) for _ in range(count)]


def sample_evaluation_problems(split: str, seed: int, operations: int, count: int) -> list[Problem]:
    """The same for every mixer and method, and independent of the training problems."""
    generator = random.Random(f"{split} {seed} {operations}")
    return [Problem.from_generator(operations, generator) for _ in range(count)]


# The report's example is a little longer than any training problem.
EXAMPLE_PROBLEM = Problem.from_generator(MAX_TRAINING_OPERATIONS + 2, random.Random("example"))
