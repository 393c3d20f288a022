"""`generate` and the cache."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache
from transformers_cases import (
    assert_cache_matches_recomputation,
    assert_close,
    create_config,
    create_model,
    create_padded_batch,
    create_token_ids,
)

from tokenmixers import Mixer, UsageError, list_mixers, register_mixer, swap_mixers
from tokenmixers.integrations.transformers.cache import MixerCacheLayer
from tokenmixers.integrations.transformers.families import FAMILIES
from tokenmixers.integrations.transformers.inputs import prepare_inputs
from tokenmixers.utils.torch_private import tree_leaves

MODES = {
    "greedy": {},
    "beam": {"num_beams": 3, "num_return_sequences": 2},
    "sampled": {"do_sample": True, "num_return_sequences": 2},
}


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("depths", [None, [0], [1, 2]])
def test_cache_matches_recomputation(mode, depths):
    assert_cache_matches_recomputation(swap_mixers(create_model(), "goose", depths=depths), **MODES[mode])


@pytest.mark.parametrize("mixer", [*list_mixers(), "attention:window=3"])
def test_cache_matches_recomputation_for_every_mixer(mixer):
    assert_cache_matches_recomputation(swap_mixers(create_model(), mixer, depths=0), **MODES["beam"])


@pytest.mark.parametrize("depths", [None, [0], [1], [0, 2]])
@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_cache_matches_recomputation_beside_sliding_windows(model_type, depths):
    assert_cache_matches_recomputation(swap_mixers(create_model(model_type), "goose", depths=depths))


def test_mixer_that_cannot_stream_generates(isolated_registry):
    @register_mixer("cumulative_sum")
    class CumulativeSum(Mixer):
        def mix(self, x, context, state):
            return x.cumsum(1), {}

    assert_cache_matches_recomputation(swap_mixers(create_model(), "cumulative_sum", depths=[0, 2]), **MODES["beam"])


@pytest.mark.parametrize("depths", [None, [0], [1]])
def test_generation_continues_from_a_returned_cache(depths):
    model, batch = swap_mixers(create_model(), "goose", depths=depths), create_padded_batch()
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    first = model.generate(**batch, **options, prefill_chunk_size=2)
    input_ids = torch.cat([first.sequences, create_token_ids(2, 2)], dim=1)
    inputs = {
        "input_ids": input_ids,
        "attention_mask": torch.nn.functional.pad(batch["attention_mask"], (0, 5), value=1),
    }
    expected = model.generate(**inputs, **options, use_cache=False)
    for cache in (copy.deepcopy(first.cache), first.cache):
        assert_close(model.generate(**inputs, **options, cache=cache).logits, expected.logits)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
def test_forward_pass_continues_from_a_cache(keyword):
    model, token_ids = swap_mixers(create_model(), "goose", depths=[0, 2]), create_token_ids(2, 9)
    cache = DynamicCache()
    chunks = [model(chunk, **{keyword: cache}).logits for chunk in token_ids.split([4, 1, 4], dim=1)]
    assert_close(torch.cat(chunks, dim=1), model(token_ids, use_cache=False).logits)
    assert cache.get_seq_length() == 9
    cache.reset()
    assert_close(model(token_ids[:, :4], **{keyword: cache}).logits, chunks[0])


@pytest.mark.parametrize(("model_type", "use_cache"), [("llama", None), ("llama", True), ("bloom", False)])
def test_traced_position_ids_are_not_assumed_to_be_packed(model_type, use_cache):
    config, token_ids = create_config(model_type), create_token_ids(1, 4)

    @torch.compile(backend="eager")
    def is_packed(position_ids):
        arguments = {"input_ids": token_ids, "position_ids": position_ids, "use_cache": use_cache}
        return prepare_inputs(arguments, config, FAMILIES[model_type]).seq_idx is not None

    assert not is_packed(torch.arange(4)[None])
    assert model_type == "bloom" or is_packed(torch.tensor([[0, 1, 0, 1]]))


def test_cache_repeats_and_selects_rows():
    model, token_ids = swap_mixers(create_model(), "goose", depths=[0, 2]), create_token_ids(2, 5)
    cache = model(token_ids[:, :4]).cache
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 1, 2]))
    rows = token_ids[[1, 0, 1]]
    assert_close(model(rows[:, 4:], cache=cache).logits, model(rows).logits[:, 4:])


def test_recurrent_state_does_not_grow():
    model = swap_mixers(create_model(), "goose", depths=1)
    layers = [model(create_token_ids(1, length)).cache.layers[1] for length in (2, 40)]
    assert all(isinstance(layer, MixerCacheLayer) for layer in layers)
    short, long = ([leaf.untyped_storage().nbytes() for leaf in tree_leaves(layer.state)] for layer in layers)
    assert short == long


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "static"}, "got a StaticCache"),
        ({"prompt_lookup_num_tokens": 2}, "assisted decoding"),
    ],
)
def test_unsupported_generation_mode_is_refused(options, message):
    model = swap_mixers(create_model(), "goose", depths=1)
    with pytest.raises(UsageError, match=message):
        model.generate(create_token_ids(1, 5), max_new_tokens=4, **options)


def test_assisted_decoding_is_refused_in_either_role():
    original, model = create_model(), swap_mixers(create_model(), "goose", depths=1)
    for target, assistant in ((model, original), (original, model)):
        with pytest.raises(UsageError, match="assisted decoding"):
            target.generate(create_token_ids(1, 5), max_new_tokens=8, assistant_model=assistant)


def test_invalid_cache_is_refused():
    original, model = create_model(), swap_mixers(create_model(), "goose", depths=1)
    token_ids = create_token_ids(1, 5)
    with pytest.raises(UsageError, match="filled by another model"):
        model(token_ids, cache=original(token_ids).cache)
    with pytest.raises(UsageError, match="not keys and values"):
        original(token_ids, cache=model(token_ids).cache)
    with pytest.raises(UsageError, match="got a StaticCache"):
        model(token_ids, cache=StaticCache(model.config, max_cache_len=8))
    cache = model(token_ids).cache
    with pytest.raises(UsageError, match="Cannot crop"):
        cache.crop(-2)
    with pytest.raises(UsageError, match="was cropped"):  # The failed call has cropped layer 0.
        model(token_ids, cache=cache)
