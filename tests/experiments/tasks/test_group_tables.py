import itertools
from collections import Counter

import pytest
import torch

from tokenmixers.experiments.tasks.groups.tables import TABLES, compute_prefix_products
from tokenmixers.experiments.tasks.groups.words import WordSplit, sample_words

ELEMENTS = torch.arange(60)


def generate_subgroup(table, generators):
    members = {0}
    while more := {int(table[g, h]) for g in members for h in generators} - members:
        members |= more
    return members


def compute_derived_series(table):
    inverse, members, orders = (table == 0).int().argmax(1), set(range(len(table))), [len(table)]
    while True:
        commutators = {int(table[table[g, h], inverse[table[h, g]]]) for g, h in itertools.product(members, repeat=2)}
        members = generate_subgroup(table, commutators)
        if len(members) == orders[-1]:
            return orders
        orders.append(len(members))


@pytest.mark.parametrize("name", TABLES)
def test_table_satisfies_group_axioms(name):
    table = TABLES[name]()
    assert table.shape == (60, 60)
    assert torch.equal(table[0], ELEMENTS) and torch.equal(table[:, 0], ELEMENTS)
    # Each row and column holds every element once, which gives closure and inverses.
    assert (table.sort(1).values == ELEMENTS).all() and (table.T.sort(1).values == ELEMENTS).all()
    assert torch.equal(table[table], table[:, table])  # (gh)k and g(hk)


@pytest.mark.parametrize(
    ("name", "abelian", "series", "element_orders"),
    [
        ("Z60", True, [60, 1], {1: 1, 2: 1, 3: 2, 4: 2, 5: 4, 6: 2, 10: 4, 12: 4, 15: 8, 20: 8, 30: 8, 60: 16}),
        ("A4xZ5", False, [60, 4, 1], {1: 1, 2: 3, 3: 8, 5: 4, 10: 12, 15: 32}),
        ("A5", False, [60], {1: 1, 2: 15, 3: 20, 5: 24}),
    ],
)
def test_group_structure_matches_theory(name, abelian, series, element_orders):
    table = TABLES[name]()
    assert torch.equal(table, table.T) == abelian
    assert compute_derived_series(table) == series
    assert Counter(len(generate_subgroup(table, [g])) for g in range(60)) == element_orders


def test_labels_compose_permutations_left_to_right():
    even = [p for p in itertools.permutations(range(5)) if torch.eye(5)[list(p)].det() > 0]
    words, products = sample_words(TABLES["A5"](), 20, 12, WordSplit.TEST)
    for word, labels in zip(words.tolist(), products.tolist(), strict=True):
        points = tuple(range(5))
        for element, label in zip(word, labels, strict=True):
            points = tuple(even[element][point] for point in points)
            assert even[label] == points
    assert torch.equal(compute_prefix_products(TABLES["Z60"](), words), words.cumsum(1) % 60)


def test_splits_seeds_and_steps_have_disjoint_words():
    keys = [
        (WordSplit.TEST,),
        (WordSplit.VALIDATION,),
        *((WordSplit.TRAINING, *key) for key in itertools.product(range(3), repeat=2)),
    ]
    words = torch.cat([sample_words(TABLES["A5"](), 100, 8, *key)[0] for key in keys])
    assert len(words.unique(dim=0)) == len(words)
    assert words.unique().tolist() == list(range(60))
