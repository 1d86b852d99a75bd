# Zensical builds the website from this file. It reads the format of MkDocs.
site_name: curvgan
site_description: Fast, exact second derivatives of GANs and other games in PyTorch
# The built pages then also work when they are opened as files.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [tables.css]

nav:
  - index.md
  - Speed up a trainer:
      - Start here: trainers.md
      - compiling.md
  - Take a mixed product:
      - Start here: products.md
      - backends.md
      - analysis.md
      - correctness.md
      - support.md
  - Find a slow layer:
      - Start here: profiling.md
      - why-slow.md
  - Train with a second-order method:
      - Start here: optimizers.md
      - unrolling.md
      - loops.md
      - graph-lifetime.md
      - training.md
      - data.md
      - runs.md
  - Write a method:
      - Start here: own-method.md
      - python.md
      - comparing.md
      - scores.md
  - Reference:
      - reference/index.md
      - reference/games.md
      - reference/compiling.md
      - reference/profiling.md
      - reference/optim.md
      - reference/linalg.md
      - reference/analysis.md
      - reference/training.md
      - reference/data.md
      - reference/resuming.md
      - reference/losses.md
      - reference/models.md
      - reference/tools.md
      - commands.md
      - platforms.md
      - gpu.md
      - Changelog: changelog.md
  - Measurements:
      - benchmarks.md
      - results.md
      - experiments.md
  - Contributing:
      - development.md
      - compiler.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      # Some examples have words after their language, which tell tests/test_docs.py how to run them.
      relaxed_headers: true
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
