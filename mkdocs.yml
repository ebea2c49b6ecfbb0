# Zensical reads this file. `make docs` builds the manual into site/; `zensical serve` previews it.
site_name: trialyard
site_description: A trial runner for people who tune PyTorch models with Optuna
use_directory_urls: false  # So that site/index.html opens from the disk.
dev_addr: 127.0.0.1:8000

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
  - Use the results:
      - Results: results.md
      - Recipes: recipes.md
  - Figures: figures.md
  - Reference:
      - Commands: cli.md
      - Python API: api.md

theme:
  font: false  # The site loads nothing from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

extra_css:
  - manual.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
