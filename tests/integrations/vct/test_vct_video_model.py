"""The video model under CompressAI's conventions, with each kind of transform."""

import copy

import pytest
import torch
from vct_cases import assert_decodes, create_clip, create_codec, create_config, create_random_model, to_float_frames

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding import DecodeError
from tokenmixers.integrations.vct import VCTConfig, VideoModel, load_model, save_model

compressai = pytest.importorskip("compressai")

MIN_PSNR = 28.1  # with the maximum quantization error of step 16 in every coefficient
LEARNED = {"transform": "learned", "channels": 8}


@pytest.fixture(params=["dct", "learned", "pretrained"])
def model(request):
    if request.param == "pretrained":
        return VideoModel.from_image_model(compressai.models.MeanScaleHyperprior(8, 12), create_config("cnn")).eval()
    return create_random_model(create_config("cnn", **LEARNED if request.param == "learned" else {}))


def test_loaded_model_decompresses_to_forward_output(model, tmp_path):
    clip = to_float_frames(create_clip(3, 17, 70))
    coded = model.compress(clip)
    save_model(model, tmp_path / "model")
    for loaded in (load_model(tmp_path / "model"), VideoModel.from_state_dict(model.state_dict()).eval()):
        assert loaded.compress(clip) == coded
        loaded.update(force=True)
        x_hat = loaded.decompress(coded["strings"], coded["shape"])["x_hat"]
        torch.testing.assert_close(x_hat, model(clip)["x_hat"].clamp(0, 1), atol=1e-4, rtol=0)


def test_each_transform_round_trips_through_codec(model, tmp_path):
    codec, frames = create_codec(model, tmp_path / "model"), create_clip(3, 17, 70)
    assert_decodes(codec, codec.encode(frames).data, frames)


def test_frame_list_is_batch_of_independent_clips():
    model = create_random_model(create_config("cnn", quant_step=(8, 16, 32)))
    clips = torch.stack([to_float_frames(create_clip()), torch.rand(3, 3, 20, 36)])
    frames = list(clips.unbind(1))
    batched, decoded = model(frames, quant_step=10), model.decompress(*model.compress(frames, quant_step=10))
    for index, clip in enumerate(clips):
        single = model(clip, quant_step=10)
        likelihoods = [next(iter(frame.values()))["y"][index] for frame in batched["likelihoods"]]
        torch.testing.assert_close(torch.stack(likelihoods), single["likelihoods"]["y"], atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.stack(decoded)[:, index], single["x_hat"].clamp(0, 1), atol=1e-4, rtol=0)


def test_compressai_loss_decreases_in_training(model):
    clip, criterion = to_float_frames(create_clip(3, 32, 32)), compressai.losses.RateDistortionLoss(0.01)
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 2e-3), []
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(criterion(model(clip), clip)["loss"] + model.aux_loss())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


def test_compressai_evaluators_match_estimates(tmp_path):
    from compressai.utils.eval_model.__main__ import inference, inference_entropy_estimation
    from compressai.utils.video.eval_model.__main__ import eval_model, eval_model_entropy_estimation

    model, frames = VideoModel(create_config("cnn", context_frames=1)).eval(), create_clip(2, 176, 176)
    actual, estimated = (
        evaluate(model, to_float_frames(frames)[0]) for evaluate in (inference, inference_entropy_estimation)
    )
    assert actual["psnr-rgb"] == pytest.approx(estimated["psnr-rgb"], abs=0.01) and actual["psnr-rgb"] > MIN_PSNR

    video = tmp_path / "clip_176x176_25fps_420_8bit.yuv"
    video.write_bytes(b"".join(frame[..., 0].numpy().tobytes() + b"\x80" * (176 * 88) for frame in frames))
    actual, estimated = eval_model(model, video, tmp_path / "bin"), eval_model_entropy_estimation(model, video)
    assert actual["psnr-rgb"] == pytest.approx(estimated["psnr-rgb"], abs=0.01) and actual["psnr-rgb"] > MIN_PSNR
    assert actual["bitrate"] == pytest.approx(estimated["bitrate"], rel=0.02)


@pytest.mark.parametrize("architecture", ["FactorizedPrior", "Cheng2020Attention", "Cheng2020AnchorCheckerboard"])
def test_pretrained_transform_matches_unmodified_image_model(architecture, tmp_path):
    sizes = (8, 12) if architecture == "FactorizedPrior" else (8,)
    image_model, x = getattr(compressai.models, architecture)(*sizes).eval(), torch.rand(1, 3, 64, 64)
    [layer for layer in image_model.g_a if isinstance(layer, torch.nn.Conv2d)][-1].bias.data.uniform_(-2, 2)
    save_model(VideoModel.from_image_model(image_model, create_config("cnn")), tmp_path / "model")
    symbols = image_model.g_a(x).round()
    assert symbols.any() and all(parameter.requires_grad for parameter in image_model.parameters())
    torch.testing.assert_close(load_model(tmp_path / "model")(x)["x_hat"], image_model.g_s(symbols), atol=1e-4, rtol=0)


def test_swapped_elic_loads_as_pretrained_transform(tmp_path):
    from tokenmixers.integrations import compressai as integration
    from tokenmixers.integrations.vct.learned import read_image_model

    elic = integration.swap_mixers(compressai.models.Elic2022Official(8, 12, groups=[4, 8]), "cnn").eval()
    integration.save_model(elic, tmp_path / "elic")
    pretrained = read_image_model("elic2022-official", tmp_path / "elic")
    save_model(VideoModel.from_image_model(pretrained, create_config("cnn")), tmp_path / "model")
    x = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(load_model(tmp_path / "model").transform.g_a(x), elic.g_a(x))


def test_pickled_module_is_rejected(tmp_path):
    from tokenmixers.integrations.vct.learned import read_image_model

    torch.save(compressai.models.FactorizedPrior(4, 4), tmp_path / "whole.pth")
    with pytest.raises(UsageError, match="pickle with code in it"):
        read_image_model("bmshj2018-factorized", tmp_path / "whole.pth")


def test_unregistered_image_model_is_rejected():
    class Unregistered(compressai.models.FactorizedPrior):
        pass

    with pytest.raises(UsageError, match="register_model"):
        VideoModel.from_image_model(Unregistered(8, 8), create_config("cnn"))


@pytest.mark.parametrize("ends", ["guided", "plain"])
def test_large_latent_has_finite_gradients_and_decodes(tmp_path, ends):
    model, frames = VideoModel(create_config("cnn", ends=ends, **LEARNED)), create_clip()
    model.transform.g_a[-1].bias.data[0] = 5000 / 16
    model.transform.g_a[-1].weight.data *= 300
    model(to_float_frames(frames))["likelihoods"]["y"].log().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    codec = create_codec(model, tmp_path / "model")
    assert codec.symbols(frames[0]).abs().max() > 5000
    assert_decodes(codec, codec.encode(frames).data, frames)


@pytest.mark.parametrize("prefix", ["forward", "encode"])
def test_inter_frame_requires_keyframe_of_same_shape(prefix):
    model, x = create_random_model(create_config("cnn")), torch.rand(1, 3, 32, 48)
    x_hat, _ = getattr(model, f"{prefix}_keyframe")(x)
    assert getattr(model, f"{prefix}_inter")(x, x_hat)[0].shape == x.shape
    for target, frame in ((model, x.mT), (model, x[..., :16]), (copy.deepcopy(model), x)):
        with pytest.raises(UsageError, match=f"must follow {prefix}_keyframe"):
            getattr(target, f"{prefix}_inter")(frame, x_hat)


@pytest.mark.parametrize("prefix", ["forward", "encode"])
def test_interleaved_clips_are_rejected(prefix):
    model, (first, second) = create_random_model(create_config("cnn")), torch.rand(2, 1, 3, 16, 16)
    keyframe, inter = getattr(model, f"{prefix}_keyframe"), getattr(model, f"{prefix}_inter")
    first_x_hat, second_x_hat = keyframe(first)[0], keyframe(second)[0]
    with pytest.raises(UsageError, match="one clip at a time"):
        inter(first, first_x_hat)
    assert inter(second, (255 * second_x_hat).round().clamp(0, 255) / 255)[0].shape == second.shape


def test_decompress_rejects_changed_synthesis_weights():
    model = VideoModel(create_config("cnn", **LEARNED)).half()
    coded = model.compress(to_float_frames(create_clip()))
    assert model.decompress(**coded)["x_hat"].dtype == torch.float16
    model.transform.g_s[0].bias.data += 1
    with pytest.raises(DecodeError, match="other weights"):
        model.decompress(**coded)


def test_strings_and_state_dict_of_other_model_are_rejected():
    model, other = create_random_model(create_config("cnn")), create_random_model(create_config("cnn"))
    with pytest.raises(DecodeError):
        other.decompress(**model.compress(to_float_frames(create_clip())))
    with pytest.raises(UsageError, match="another model"):
        VideoModel(create_config("cnn", quant_step=20)).load_state_dict(model.state_dict())


@pytest.mark.parametrize("frames", [create_clip(), torch.rand(3, 8, 8), [], [torch.rand(1, 3, 8, 8), torch.rand(1)]])
def test_invalid_frames_are_rejected(frames):
    with pytest.raises(UsageError, match="Frames must be floats"):
        VideoModel(create_config("cnn"))(frames)


@pytest.mark.slow
def test_paper_preset_trains_and_round_trips(tmp_path):
    model, frames = VideoModel(VCTConfig.preset("paper", "attention")), create_clip(3, 64, 100)
    clip, criterion = to_float_frames(frames), compressai.losses.RateDistortionLoss(0.01)
    before = criterion(model(clip), clip)["loss"]
    before.backward()
    torch.optim.AdamW(model.parameters(), 1e-4).step()
    assert criterion(model(clip), clip)["loss"] < before
    codec = create_codec(model, tmp_path / "model")
    assert_decodes(codec, codec.encode(frames).data, frames)
