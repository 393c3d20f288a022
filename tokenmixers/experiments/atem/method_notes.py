"""The sentences in the report of `atem compare` that describe its data and its training."""

from collections.abc import Sequence

from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.plan import ComparisonPlan
from tokenmixers.experiments.matching import TOLERANCE

CONDITIONING_NOTES = {
    "attention-free": "attention-free: the co-located features of T_joint are added to the input of T_cur",
    "cross-attention": "VCT's cross-attention, which mixes tokens in every arm, including identity",
}
OPTIMIZER_NOTES = {
    "adamw": "AdamW trains all weights.",
    "muon": "Muon trains the linear layers and every matrix of every mixer, and AdamW the other weights.",
    "muon-linear": "Muon trains the linear layers, and AdamW all other weights, such as token-axis and low-rank ones.",
}
PAN_INTRODUCTION = [
    "Every clip is a photograph that moves by exactly one token in each frame. A token's content is therefore already "
    "in the previous frame, but at the neighboring position, and a model that finds it there needs few bits.",
    "identity mixes no tokens, so it sees only the same position in the previous frames and cannot use the motion. "
    "pooling sees the neighbors, but only as an average. cnn and mlp have a weight for each offset, so they can select "
    "the right neighbor. attention has to learn that offset from its position embeddings, which takes more steps.",
    "These clips isolate one ability, and the models train briefly. The ranking on real video differs.",
]


def format_clips(clips: Sequence[Clip], is_synthetic: bool) -> str:
    names = ", ".join(clip.name for clip in clips) if len(clips) <= 5 else f"{len(clips)} videos"
    names = f"{len(clips)} synthetic clips" if is_synthetic else names
    return f"{names} ({sum(clip.length for clip in clips)} frames)"


def format_training_notes(plan: ComparisonPlan) -> list[str]:
    settings, config = plan.settings, plan.config
    steps = ", ".join(f"{recipe.steps} ({stage})" for stage, recipe in plan.recipes.items())
    sizes = "The mixers have the same width, so their parameter counts differ."
    if plan.parameter_target is not None:
        sizes = (
            f"Each mixer's channel MLPs have the width that gives {plan.parameter_target:,} parameters, "
            f"within {TOLERANCE:.0%}."
        )
    return [
        f"{settings.seeds} seed(s), each with its own initial weights and training crops. "
        f"Training steps, of {settings.batch_size} blocks each: {steps}.",
        f"The transform is {config.transform}, and the embedding and heads are {config.ends}. "
        f"Conditioning is {CONDITIONING_NOTES[config.conditioning]}.",
        OPTIMIZER_NOTES[plan.recipes["entropy"].optimizer],
        sizes,
    ]


def format_search_note(plan: ComparisonPlan, clips: Sequence[Clip]) -> str:
    candidates = ", ".join(f"{rate:g}" for rate in plan.learning_rates)
    return (
        f"Each mixer tried the learning rates {candidates} for {plan.search_steps} steps, and uses the one with the "
        f"lowest loss on {format_clips(clips, plan.settings.train is None)}, which are neither training nor test clips."
    )
