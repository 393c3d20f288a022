"""What each mixer costs, and the learning rate that it was given."""

from tokenmixers.experiments.atem import plots
from tokenmixers.experiments.atem.sections.report_data import ReportData
from tokenmixers.experiments.report import Block, Column, PngImage, Section, Table

COST_PLOT = "costs.png"
COSTS = (
    Column("parameters", "parameters", ",.0f"),
    Column("mlp_width", "MLP width", ",.0f"),
    Column("macs_per_pixel", "MACs per pixel", ",.0f"),
    Column("learning_rate", "learning rate", ".3g"),
    Column("train_seconds", "train s", ",.1f"),
    Column("encode_seconds", "encode s", ",.2f"),
    Column("decode_seconds", "decode s", ",.2f"),
)


def create_cost_sections(data: ReportData) -> list[Section]:
    costs = {mixer: {cost.key: cost.compute_mean(runs) for cost in COSTS} for mixer, runs in data.runs.items()}
    data.summary["costs"] = costs
    rows = [[mixer, *(cost.format_value(means[cost.key]) for cost in COSTS)] for mixer, means in costs.items()]
    note = f"Means over seeds and rates, for training one model and coding all {data.frame_count:,} test frames."
    if data.is_estimate:
        note += " The coding times are those of the sample of real files, scaled by the number of pixels."
    blocks: list[Block] = [note, Table(["mixer", *(cost.title for cost in COSTS)], rows).drop_empty_columns()]

    if len(data.ranking.scores) > 1:
        axes = {
            "parameters": ("parameters", 1),
            "macs_per_pixel": ("multiply-adds per pixel", 1),
            "decode_seconds": ("decoding milliseconds per frame", 1000 / data.frame_count),
        }
        values = {
            label: {mixer: scale * cost for mixer in data.ranking.scores if (cost := costs[mixer][key]) is not None}
            for key, (label, scale) in axes.items()
        }
        png = plots.plot_costs(values, data.ranking, data.styles, f"{data.change_name} against {data.reference}")
        blocks.append(PngImage(COST_PLOT, "Lower and further left is better. Bars span the seeds.", png))
    return [Section("Cost", blocks), *_create_search_sections(data)]


def _create_search_sections(data: ReportData) -> list[Section]:
    if not (searches := data.results.get("learning_rate_search")):
        return []
    candidates = sorted({trial["learning_rate"] for search in searches.values() for trial in search["trials"]})
    rows = []
    for mixer, search in searches.items():
        losses = {trial["learning_rate"]: trial["loss"] for trial in search["trials"]}
        cells = {rate: "diverged" if loss is None else f"{loss:.5g}" for rate, loss in losses.items()}
        chosen = "none" if search["learning_rate"] is None else f"{search['learning_rate']:.3g}"
        rows.append([mixer, chosen, *(cells.get(rate, "") for rate in candidates)])
    table = Table(["mixer", "chosen", *(f"{rate:.3g}" for rate in candidates)], rows)
    blocks: list[Block] = ["The loss on the validation clips at each learning rate. Lower is better.", table]
    ends = (candidates[0], candidates[-1])
    if mixers := [mixer for mixer, search in searches.items() if search["learning_rate"] in ends]:
        blocks.append(
            f"The choice for {', '.join(mixers)} is at an end of the range, so a better rate may lie outside."
        )
    return [Section("Learning rates", blocks)]
