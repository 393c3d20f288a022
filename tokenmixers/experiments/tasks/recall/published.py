"""The published accuracies, and how a run's settings differ from theirs."""

from tokenmixers.experiments.results import JsonObject
from tokenmixers.experiments.tasks.recall.settings import BUDGET_LENGTH, PRIMER, RecallShape

SOURCE = (
    "Published figures are for width 64, read to about 0.03 off the plots in Zoology (arXiv 2312.04927) and the "
    "Eagle and Finch paper (arXiv 2404.05892)."
)
_SHAPES = (RecallShape(64, 4), RecallShape(128, 8), RecallShape(256, 16), RecallShape(512, 64))
_ACCURACIES = {
    "attention": (1.0, 1.0, 1.0, 1.0),
    "rwkv4": (0.93, 0.31, 0.13, 0.0),
    "eagle": (1.0, 1.0, 1.0, 0.03),
    "finch": (1.0, 1.0, 1.0, 0.97),
}
PUBLISHED = {
    (mixer, shape): accuracy for mixer, row in _ACCURACIES.items() for shape, accuracy in zip(_SHAPES, row, strict=True)
}


def list_differences(settings: JsonObject, rate_count: int) -> list[tuple[str, str, str]]:
    """Return (setting, value in this study, value in Zoology's code) for each setting that differs."""
    sequences = settings["steps"] * settings["batch_size"]
    curriculum = f"{settings['primer_steps']:,} steps on {PRIMER}, then each shape in turn"
    rows = [
        ("width", settings["dim"], 64),
        ("blocks", settings["depth"], 2),
        ("vocabulary", settings["vocabulary"], 8192),
        ("curriculum", curriculum if settings["primer_steps"] else "none", "none"),
        ("training sequences for each shape", f"{sequences:,}, each seen once", "100,000, seen up to 64 times"),
        ("tokens in a step", f"{settings['batch_size'] * BUDGET_LENGTH:,}", "65,536 (32,768 at length 64)"),
        ("optimizer", settings["optimizer"], "adamw"),
        ("weight decay", settings["weight_decay"], 0.1),
        ("schedule", "linear warm-up and decay", "cosine decay"),
        ("learning rate", f"best of {rate_count} on validation sequences", "best of 4 on the test sequences"),
        ("attention", "rotary positions, no dropout", "learned positions, dropout"),
        ("MLP", f"hidden width {settings['mlp_ratio'] * settings['dim']:g}", "none"),
        ("embeddings", f"start at {settings['embedding_std']:g}, and are divided by that", "start at 0.02"),
        ("logits", "over the values", "over all tokens"),
        ("test sequences", settings["test_sequences"], 3000),
    ]
    return [(name, str(value), str(published)) for name, value, published in rows if value != published]
