site_name: omniloader
site_description: Samplers and collators for variable-length data in PyTorch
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
  - Start: index.md
  - Recipes:
      - recipes/fine-tune.md
      - recipes/packing.md
      - recipes/pretrain.md
      - recipes/speech.md
      - recipes/translation.md
      - recipes/embeddings.md
      - recipes/vision-language.md
      - recipes/inference.md
      - recipes/rollouts.md
  - Batching:
      - choosing.md
      - samplers.md
      - bucketing.md
      - budgets.md
      - costs.md
      - tuning.md
      - files.md
  - Data:
      - lengths.md
      - collation.md
      - data.md
      - scale.md
      - streams.md
  - Training runs:
      - ranks.md
      - resuming.md
      - epochs.md
      - canonical.md
  - Frameworks:
      - frameworks/index.md
      - frameworks/lightning.md
      - frameworks/fabric.md
      - frameworks/accelerate.md
      - frameworks/transformers.md
  - migrating.md
  - extending.md
  - architecture.md
  - benchmarks.md
  - reference.md
