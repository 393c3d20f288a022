"""Conversion: swaps a copy of a pretrained transformers model, and distills the original into the new mixers."""

import copy
import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.conversion.images import Images, cycle_batches
from tokenmixers.integrations.conversion.projections import copy_projections
from tokenmixers.integrations.conversion.training import (
    ConversionStage,
    ConversionTrainer,
    StepCallback,
    create_training_copy,
    translate_forward_error,
    validate_conversion,
)
from tokenmixers.integrations.swapping.selection import MixerAssignment, validate_swap_arguments
from tokenmixers.integrations.transformers.adapter import TransformersSite
from tokenmixers.integrations.transformers.convert.activations import (
    SiteActivations,
    record_activations,
    replay_activations,
)
from tokenmixers.integrations.transformers.convert.objective import create_objective
from tokenmixers.integrations.transformers.convert.optimizer import create_optimizer
from tokenmixers.integrations.transformers.convert.projections import add_head_options, read_projections
from tokenmixers.integrations.transformers.convert.sensitivity import measure_sensitivities
from tokenmixers.integrations.transformers.convert.tokens import TokenIds, cycle_sequences, split_sequences
from tokenmixers.integrations.transformers.inputs import prepare_inputs
from tokenmixers.integrations.transformers.plan import plan_swap
from tokenmixers.integrations.transformers.swap import Model, swap_mixers
from tokenmixers.ops.tensors import get_compute_dtype

_CALIBRATION_BATCH_COUNT, _EVALUATION_BATCH_COUNT = 4, 2
_FIRST_TOKEN_STRIDE = 8
_MODEL_STAGE_RATE = 0.1  # Relative to the learning rates of the sites stage.


@torch.inference_mode(False)
@torch.enable_grad()
def convert_mixers(
    model: Model,
    mixer: MixerAssignment,
    token_ids: TokenIds | Images,
    *,
    layer_count: int | None = None,
    site_steps: int = 400,
    model_steps: int = 100,
    batch_size: int = 2,
    sequence_length: int | None = None,
    site_epochs: int = 2,
    cache_bytes: int = 2**31,
    learning_rate_scale: float = 1.0,
    bfloat16: bool = False,
    on_step: StepCallback | None = None,
    **options: Any,
) -> Model:
    """Return a swapped copy of a transformers model, with the new mixers trained to reproduce the original's output.

    That output is the next-token distribution of a causal language model, and the last hidden states of any other.

    Args:
        model: The pretrained model. It is never modified, and the copy differs from it only in the swapped sites.
        mixer: As for `swap_mixers`.
        token_ids: Unlabelled text: integers (N,) or (rows, T), a tokenizer's output, or a list or dataset of these.
            For a vision model, preprocessed images: a tensor (N, C, H, W), a dataset or a data loader.
        layer_count: Replace only this many of the selected layers: those that depend least on distant tokens.
        site_steps: The number of steps that train each mixer to match the module that it replaces.
        model_steps: The number of further steps that train the mixers to match the whole model's output.
        batch_size: The number of sequences or images in a step.
        sequence_length: The number of tokens in a sequence. The default is the length of the rows, up to 512.
        site_epochs: The number of site steps that use each batch. The original runs only once for them.
        cache_bytes: The limit on the memory of the activations that are stored for those steps.
        learning_rate_scale: A factor for all learning rates.
        bfloat16: Whether to train under bfloat16 autocast.
        on_step: Called after each step with the stage ("sites" or "model"), its step count so far and the loss.
        **options: Site selectors and mixer options, as for `swap_mixers`.

    Raises:
        UsageError: If an argument or the data is invalid, the model cannot be swapped, or the loss is not finite.
    """
    validate_swap_arguments(mixer, dry_run=False)
    validate_conversion(model, site_steps, model_steps, learning_rate_scale, options)
    require_int(1, batch_size=batch_size, site_epochs=site_epochs, cache_bytes=cache_bytes)
    trainer = ConversionTrainer(bfloat16, on_step)
    sites = plan_swap(model, mixer=mixer, **options).swapped
    with redirect_stdout(io.StringIO()):  # A dry run validates the model and the mixers before the calibration.
        _swap_sites(model, sites, dry_run=True)
    if layer_count is not None:
        require_int(1, layer_count=layer_count)
        if layer_count > len(sites):
            raise UsageError(f"layer_count={layer_count} exceeds the number of selected layers, {len(sites)}.")
    batches = _cycle_data(model, sites[0], token_ids, batch_size, sequence_length)
    sample = list(islice(batches, _CALIBRATION_BATCH_COUNT))

    family, teacher = sites[0].family, create_training_copy(model)
    objective = create_objective(teacher, family)
    with torch.autocast(sample[0].device.type, enabled=False):
        with translate_forward_error(f"a batch of shape {tuple(sample[0].shape)}"):
            sensitivities = measure_sensitivities(teacher, objective, sites, sample)
        if layer_count is not None:
            ranked = sorted(sites, key=lambda site: sensitivities[site.path].estimate_context_loss(family.causal))
            sites = [site for site in sites if site in ranked[:layer_count]]
        converted = _swap_sites(copy.deepcopy(model), sites)
        student = create_training_copy(converted, [f"{site.path}.mixer" for site in sites])
        adapters = [student.get_submodule(site.path) for site in sites]
        for adapter in adapters:
            path = adapter.site.path
            copy_projections(read_projections(teacher.get_submodule(path), adapter, teacher.config), adapter.mixer)
            with torch.no_grad():
                adapter.mixer.init_from_attention(torch.cat([x.inputs[0] for x in sensitivities[path].activations]))
        metrics = [sensitivities[site.path].compute_metric() for site in sites]
    sensitivities.clear()  # Frees the sample's activations.

    mixer_inputs = prepare_inputs(objective.get_arguments(sample[0]), teacher.config, family)

    # A decoder's first layer marks the first token, which becomes the attention sink of all later attention layers.
    # A batch has too few first tokens to learn that, so some of its tokens also run as sequences of length 1.
    marks_sink = family.causal and sites[0].depth == 0

    def record_next_batch() -> list[SiteActivations]:
        batch = next(batches)
        calls = record_activations(teacher, sites, partial(objective.run_backbone, teacher, batch))
        if marks_sink:
            first_tokens = batch.flatten()[::_FIRST_TOKEN_STRIDE, None]
            calls += record_activations(teacher, sites[:1], partial(objective.run_backbone, teacher, first_tokens))
        return calls

    def compute_site_loss(calls: list[SiteActivations]) -> Tensor:
        loss_functions = [*(metric.compute_loss for metric in metrics), metrics[0].compute_first_token_loss]
        losses = [
            compute_loss(adapter(*inputs, mixer_inputs=mixer_inputs)[0] - target)
            for (inputs, target), adapter, compute_loss in zip(calls, cycle(adapters), loss_functions, strict=False)
        ]
        return torch.stack(losses).sum() / len(adapters)

    def compute_model_loss(batch: Tensor) -> Tensor:
        target = objective.compute_output(teacher, batch)
        return objective.compute_error(objective.compute_output(student, batch), target)

    activations = replay_activations(record_next_batch, site_steps, site_epochs, cache_bytes)
    site_losses = (compute_site_loss(batch) for batch in activations)
    model_losses = (compute_model_loss(batch) for batch in batches)
    mixers = nn.ModuleList(adapter.mixer for adapter in adapters)
    model_rate = learning_rate_scale * _MODEL_STAGE_RATE
    trainer.train_mixers(
        mixers,
        nn.ModuleList(converted.get_submodule(f"{site.path}.mixer") for site in sites),
        [
            ConversionStage("sites", site_steps, partial(create_optimizer, mixers, learning_rate_scale), site_losses),
            ConversionStage("model", model_steps, partial(create_optimizer, mixers, model_rate), model_losses),
        ],
        lambda: torch.stack([compute_model_loss(batch) for batch in sample[:_EVALUATION_BATCH_COUNT]]).mean(),
    )
    return converted


def _swap_sites(model: Any, sites: list[TransformersSite], dry_run: bool = False) -> Any:
    choices = {
        site.path: (str(site.mixer), add_head_options(site, model.get_submodule(site.path), model.config))
        for site in sites
    }
    return swap_mixers(model, choices, dry_run=dry_run)


def _cycle_data(model: Any, site: TransformersSite, data: Any, batch_size: int, length: int | None) -> Iterator[Tensor]:
    parameter = next(model.parameters())
    if site.family.is_vision:
        if length is not None:
            raise UsageError(f"sequence_length={length} does not apply to a vision model.")
        return cycle_batches(data, batch_size, parameter.device, get_compute_dtype(parameter.dtype))
    if length is not None:
        require_int(2, sequence_length=length)
        if length > (limit := getattr(model.config, "max_position_embeddings", None) or length):
            raise UsageError(f"sequence_length={length} exceeds the model's max_position_embeddings={limit}.")
    sequences = split_sequences(data, length, site.max_len, len(model.get_input_embeddings().weight))
    return cycle_sequences(sequences, batch_size, parameter.device)
