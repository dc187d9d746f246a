site_name: dither
site_description: Bayesian neural networks for PyTorch, at the price of ordinary training

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Start:
      - index.md
      - choosing.md
      - mathematics.md
  - Training:
      - optimizers.md
      - vadamw.md
      - fit.md
      - tuning.md
      - diagnostics.md
      - mnist.md
  - Using a posterior:
      - predictions.md
      - calibration.md
      - decisions.md
      - plots.md
      - pruning.md
      - export.md
      - bandits.md
      - files.md
  - Tables:
      - tables.md
      - command-line.md
      - reading.md
  - Larger models:
      - models.md
      - laplace.md
      - pretrained.md
      - stacks.md
      - distributed.md
  - Evidence:
      - speed.md
      - benchmarks.md
      - papers.md
  - Reference:
      - api.md
      - development.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
