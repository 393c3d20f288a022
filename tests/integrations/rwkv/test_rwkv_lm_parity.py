"""The language models against the `rwkv` package and transformers."""

import json

import pytest
import torch
import torch.nn.functional as F
from rwkv_cases import (
    VOCAB_SIZE,
    assert_near,
    create_config,
    create_tokens,
    create_weights,
    parametrize_versions,
    stream_token_by_token,
)

from tokenmixers import UsageError
from tokenmixers.bench.rwkv_peer import load_package_model
from tokenmixers.integrations.rwkv import create_rwkv, load_rwkv


@parametrize_versions
@torch.no_grad()
def test_logits_and_greedy_tokens_match_rwkv_package(version, tmp_path):
    torch.save(create_weights(version), path := tmp_path / "model.pth")
    model, tokens = load_rwkv(path), create_tokens(1, 256)
    reference = load_package_model(path, version)
    expected, state = reference.forward(tokens[0].tolist(), None, full_output=True)
    assert model.config == create_config(version)
    assert expected.std() > 0.3
    assert_near(model(tokens)[0], expected, 1e-4)
    assert_near(stream_token_by_token(model, tokens)[0][0], expected, 1e-4)
    logits, expected_tokens = expected[-1], []
    for _ in range(8):
        expected_tokens.append(int(logits.argmax()))
        logits, state = reference.forward(expected_tokens[-1:], state)
    assert model.generate(tokens, 8) == [expected_tokens]


@parametrize_versions
def test_rwkv_package_loads_trained_model(version, tmp_path):
    model = create_rwkv(version, vocab_size=VOCAB_SIZE, dim=64, depth=2, **{} if version == 4 else {"head_size": 32})
    text = torch.arange(24).remainder(6)[None] * 7
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(12):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(text[:, :-1])[0], text[0, 1:])
        loss.backward()
        optimizer.step()
    assert loss < 0.1
    assert model.generate(text[:, :2], 6) == text[:, 2:8].tolist()
    model.save(path := tmp_path / "trained.pth")
    expected, _ = load_package_model(path, version).forward(text[0].tolist(), None, full_output=True)
    assert_near(model(text)[0], expected, 1e-4)


def create_transformers_model(**settings):
    from transformers import RwkvConfig, RwkvForCausalLM

    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 96, "num_hidden_layers": 3, "rescale_every": 2}
    model = RwkvForCausalLM(RwkvConfig(**sizes | settings))
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (0.1 if parameter.dim() == 2 else 0.5)
    return model


@pytest.mark.parametrize("settings", [{}, {"layer_norm_epsilon": 0.1}, {"tie_word_embeddings": True}], ids=str)
@torch.no_grad()
def test_load_accepts_transformers_module_directory_and_shards(settings, tmp_path):
    reference, tokens = create_transformers_model(**settings), create_tokens(2, 40)
    reference.save_pretrained(tmp_path / "full")
    reference.save_pretrained(tmp_path / "shards", max_shard_size="600KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    expected = reference(tokens).logits
    for source in (reference, tmp_path / "full", tmp_path / "full/model.safetensors", tmp_path / "shards"):
        assert_near(load_rwkv(source)(tokens), expected, 1e-4)


@torch.no_grad()
def test_load_restores_or_rejects_rescaled_weights(tmp_path):
    reference, tokens = create_transformers_model().eval(), create_tokens(1, 9)
    expected = reference.train()(tokens).logits
    reference.eval()(tokens)
    reference.save_pretrained(tmp_path)
    assert_near(load_rwkv(reference)(tokens), expected, 1e-4)
    with pytest.raises(UsageError, match="rescaled_every=2"):
        load_rwkv(tmp_path)
    assert_near(load_rwkv(tmp_path, rescaled_every=2)(tokens), expected, 1e-4)
    assert (load_rwkv(tmp_path, rescaled_every=0)(tokens) - expected).abs().max() > 0.01


@torch.no_grad()
def test_save_converts_transformers_model_to_official_format(tmp_path):
    reference, tokens = create_transformers_model(), create_tokens(1, 9)
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    load_rwkv(tmp_path).save(path := tmp_path / "official.pth")
    logits, _ = load_package_model(path, 4).forward(tokens[0].tolist(), None, full_output=True)
    assert_near(logits, reference(tokens).logits[0], 1e-4)
    with pytest.raises(UsageError, match=r"eps.*0\.1"):
        load_rwkv(reference.state_dict(), norm_eps=0.1).save(path)


def test_load_rejects_unsupported_transformers_models(tmp_path):
    with pytest.raises(UsageError, match="width 64 in a model of width 96"):
        load_rwkv(create_transformers_model(attention_hidden_size=64))
    with pytest.raises(UsageError, match=r"missing head\.weight"):
        load_rwkv(create_transformers_model().rwkv)
    create_transformers_model().save_pretrained(tmp_path, max_shard_size="600KB")
    settings = json.loads((config := tmp_path / "config.json").read_text())
    for change, cause in (({"num_hidden_layers": 4}, "num_hidden_layers=4"), ({"model_type": "rwkv5"}, "for 'rwkv5'")):
        config.write_text(json.dumps(settings | change))
        with pytest.raises(UsageError, match=cause):
            load_rwkv(tmp_path)
    (shard := min(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(UsageError, match=f"Cannot read .*{shard.name}"):
        load_rwkv(tmp_path)
