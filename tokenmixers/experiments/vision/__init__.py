"""`tokenmixers vision`: mixers compared in one timm backbone, on image classification."""
