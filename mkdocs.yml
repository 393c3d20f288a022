site_name: tokenmixers
site_description: Attention, pooling, MLP, CNN and RWKV token mixers behind one PyTorch interface
strict: true
use_directory_urls: false # The built site then also opens from the file system.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Getting started:
      - quickstart.md
      - install.md
      - choosing.md
  - Guides:
      - mixers.md
      - plugins.md
      - ops.md
      - onnx.md
      - Vision:
          - timm.md
          - conversion.md
          - vision.md
      - Compression:
          - atem.md
          - atem-evaluate.md
          - atem-report.md
          - codec.md
          - video-data.md
          - video-metrics.md
          - compressai.md
      - Language and state tracking:
          - lm.md
          - transformers.md
          - rwkv.md
          - thinking.md
          - groups.md
          - coinflip.md
          - recall.md
      - experiments.md
      - benchmarks.md
  - Results:
      - results/speed.md
      - results/rwkv.md
      - results/timm.md
      - results/conversion.md
      - results/vision.md
      - results/atem.md
      - results/compressai.md
      - results/groups.md
      - results/coinflip.md
      - results/recall.md
      - results/lm.md
  - Reference:
      - api/mixers.md
      - api/ops.md
      - api/integrations.md
      - api/experiments.md
      - timm-coverage.md
      - transformers-coverage.md
      - formats.md
      - triton.md
  - Contributing:
      - contributing.md
      - architecture.md
      - adding-a-mixer.md
      - adding-an-op.md
      - adding-a-timm-family.md
      - adding-an-experiment.md
