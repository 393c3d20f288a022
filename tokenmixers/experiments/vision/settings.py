"""The options of `tokenmixers vision`. This module imports without the `experiments` extra."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenmixers.errors import UsageError, require_int, require_non_negative, require_positive
from tokenmixers.experiments.settings import StudySettings

MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True, kw_only=True)
class VisionSettings(StudySettings):
    """Train one timm backbone from scratch with each mixer, and compare accuracy, size and speed."""

    data: Path
    """An image directory, DATA/train/CLASS/* beside DATA/test or DATA/val. With --dataset, that data set's root."""
    dataset: str | None = None
    """A timm data set, such as torch/fashion_mnist, hfds/NAME or wds/NAME."""
    download: bool = False
    """Let timm download the data set."""
    train_split: str | None = None
    """The split to train on. By default train."""
    test_split: str | None = None
    """The split to score on. By default test, or else the validation split."""
    holdout: float | None = None
    """Score on this fraction of each class's training images, which are then not trained on, and read no test split."""
    drop_duplicates: bool = False
    """Leave out training images that are also among the scored ones, where they would otherwise be an error."""
    mixers: str = "stock,attention,pooling,mlp,cnn,finch,goose,identity"
    """Comma-separated mixers, such as finch:head_size=32. stock is the unswapped backbone, and identity the control."""
    mixer_args: tuple[str, ...] = ()
    """NAME=VALUE options, such as head_size=32. Each goes to the mixers that have it."""
    backbone: str = "vit_tiny_patch16_224"
    """A timm architecture."""
    backbone_args: tuple[str, ...] = ()
    """NAME=VALUE arguments for timm.create_model, such as patch_size=4 depth=6."""
    image_size: int | None = None
    """Each image's central square is resized to this size. By default the backbone's own."""
    augment: Literal["none", "shift", "shift-flip"] = "shift"
    """shift moves training images by up to 1/16 of their size. shift-flip also mirrors half of them."""
    optimizer: Literal["adamw", "muon", "muon-linear"] = "muon-linear"
    """muon-linear is Muon for linear layers and AdamW for the rest. muon also covers the mixers' other matrices."""
    learning_rate: float = 3e-3
    """The peak learning rate."""
    weight_decay: float = 0.05
    """For the weights of linear layers."""

    def validate(self) -> None:
        super().validate()
        if self.image_size is not None:
            require_int(1, image_size=self.image_size)
            if self.image_size > MAX_IMAGE_SIZE:
                raise UsageError(f"image_size must be at most {MAX_IMAGE_SIZE}, got {self.image_size}.")
        require_positive(learning_rate=self.learning_rate)
        require_non_negative(weight_decay=self.weight_decay)
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise UsageError(f"holdout must be a fraction between 0 and 1, got {self.holdout}.")
        if self.holdout is not None and self.test_split is not None:
            raise UsageError("Give --holdout or --test-split, not both.")
        if self.download and self.dataset is None:
            raise UsageError("--download needs --dataset.")
