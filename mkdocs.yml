site_name: omniloader
site_description: Batching for variable-length data in PyTorch
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - loader.md
  - steps.md
  - unpad.md
  - choosing.md
  - Recipes:
      - recipes/fine-tune.md
      - recipes/preferences.md
      - recipes/packing.md
      - recipes/pretrain.md
      - recipes/speech.md
      - recipes/translation.md
      - recipes/embeddings.md
      - recipes/vision-language.md
      - recipes/inference.md
      - recipes/rollouts.md
  - Data and settings:
      - policies.md
      - lengths.md
      - streams.md
      - corpora.md
      - data.md
      - tuning.md
      - files.md
      - migrating.md
  - Frameworks:
      - frameworks/index.md
      - frameworks/transformers.md
      - frameworks/accelerate.md
      - frameworks/lightning.md
  - The parts:
      - samplers.md
      - bucketing.md
      - collation.md
      - make_loader.md
      - canonical.md
      - extending.md
      - architecture.md
  - benchmarks.md
  - reference.md
