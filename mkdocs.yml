site_name: jaxgp
theme:
  font: false
  features: [content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
nav:
  - Getting started: index.md
  - tables.md
  - observations.md
  - approximations.md
  - vecchia.md
  - kernels.md
  - training.md
  - posteriors.md
  - transformations.md
  - embedding.md
  - sklearn.md
  - scaling.md
  - extending.md
  - troubleshooting.md
  - migrating.md
  - Notebooks:
      - notebooks/1_getting_started.md
      - notebooks/2_approximations.md
      - notebooks/3_mauna_loa.md
      - notebooks/4_batches.md
      - notebooks/5_inside_larger_models.md
      - notebooks/6_classes_and_counts.md
      - notebooks/7_bayesian_optimization.md
      - notebooks/8_spatial_and_time_series.md
      - notebooks/9_tables.md
  - theory.md
  - benchmarks.md
  - architecture.md
  - api.md
