# `make docs` builds the manual into site/, and `mkdocs serve` previews it.
site_name: trialyard
site_description: A trial runner for people who tune PyTorch models with Optuna
strict: true
use_directory_urls: false  # So that site/index.html opens from the disk.
dev_addr: 127.0.0.1:8000

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here: index.md
  - Bring your code:
      - Optuna scripts and notebooks: scripts.md
      - Training with fit or your own loop: training.md
      - Lightning and Transformers: frameworks.md
      - Any command: any-command.md
  - Run a study:
      - Running and watching: running.md
      - Pruning, pausing and folds: pruning.md
      - Checkpoints: checkpoints.md
      - GPUs, hosts and Slurm: hardware.md
      - Storage and faults: storage.md
  - Results: results.md
  - Figures: figures.md
  - Reference:
      - Commands: cli.md
      - Python API: api.md
      - Observers and meters: observers.md

theme:
  name: material
  font: false  # The site loads nothing from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    primary: blue grey
    accent: indigo

extra_css:
  - manual.css

hooks:
  - scripts/mkdocs_hooks.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.links]
          options:
            extensions:
              - scripts/mkdocs_hooks.py:PlainDocstrings
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
