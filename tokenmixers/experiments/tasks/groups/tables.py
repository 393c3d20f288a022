"""Three groups of order 60, as multiplication tables. Element 0 is the identity."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

ORDER = 60


def create_cyclic_table(order: int) -> Tensor:
    elements = torch.arange(order)
    return (elements[:, None] + elements) % order


def create_alternating_table(points: int) -> Tensor:
    """The even permutations in lexicographic order. table[g, h] is g and then h."""
    even = [
        permutation
        for permutation in itertools.permutations(range(points))
        if sum(first > second for first, second in itertools.combinations(permutation, 2)) % 2 == 0
    ]
    return torch.tensor([[even.index(tuple(h[point] for point in g)) for h in even] for g in even])


def create_product_table(first: Tensor, second: Tensor) -> Tensor:
    order = len(first) * len(second)
    return (first[:, None, :, None] * len(second) + second[None, :, None, :]).reshape(order, order)


TABLES: dict[str, Callable[[], Tensor]] = {
    "Z60": lambda: create_cyclic_table(ORDER),
    "A4xZ5": lambda: create_product_table(create_alternating_table(4), create_cyclic_table(5)),
    "A5": lambda: create_alternating_table(5),
}


def compute_prefix_products(table: Tensor, words: Tensor) -> Tensor:
    """Words (B, T) -> the product of each prefix, (B, T)."""
    return torch.stack(list(itertools.accumulate(words.unbind(1), lambda product, g: table[product, g])), dim=1)
