"""The contract's rules for `torch.compile` and `torch.export`: traced programs match eager mode."""

from typing import Any

import torch
from torch import Tensor

from tokenmixers.contract.mixer_under_test import (
    PREFIXED_GRID,
    PREFIXED_VIDEO,
    MixerUnderTest,
    assert_close,
    compute_gradients,
    create_seq_idx,
)


def _list_traced_calls(case: MixerUnderTest) -> list[tuple[Tensor, dict[str, Any]]]:
    """The arguments of a call with x only, and of one for each further kind of input that the mixer declares."""
    x, mask = case.sample_padded_tokens(20)
    masked_call = x.detach().nan_to_num(0.0).requires_grad_(), {"mask": mask}
    calls = [(case.sample_tokens(20), {}), masked_call, (case.sample_tokens(37), PREFIXED_GRID.kwargs)]
    if case.cls.capabilities.packs:
        calls.append((case.sample_tokens(20, 2), {"seq_idx": create_seq_idx([[3, 1, 16], [12, 8]], case.device)}))
    if case.cls.capabilities.video_grids and not case.cls.get_grid_options(3):
        calls.append((case.sample_tokens(PREFIXED_VIDEO.length), PREFIXED_VIDEO.kwargs))
    return calls


def check_compilation(case: MixerUnderTest) -> None:
    mixer = case.create_perturbed_mixer()

    def call_mixer(x: Tensor, **kwargs: Any) -> Tensor:  # Its compilations do not count towards those of `forward`.
        return mixer(x, **kwargs)

    with torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
        compiled = torch.compile(call_mixer, fullgraph=True, dynamic=False, backend=case.compile_backend)
        for x, kwargs in _list_traced_calls(case):
            y, expected = compiled(x, **kwargs), mixer(x, **kwargs)
            assert_close(y, expected, "compiled outputs differ from eager mode")
            gradients, expected_gradients = compute_gradients(y, x, mixer), compute_gradients(expected, x, mixer)
            assert_close(gradients, expected_gradients, "compiled gradients differ from eager mode")


def check_export(case: MixerUnderTest) -> None:
    mixer = case.create_perturbed_mixer()
    for x, kwargs in _list_traced_calls(case):
        exported = torch.export.export(mixer, (torch.randn_like(x),), kwargs).module()
        assert_close(exported(x, **kwargs), mixer(x, **kwargs), "exported outputs differ from eager mode")
