site_name: uqkernels
site_dir: build/site
use_directory_urls: false  # The built pages then open without a server.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.tabs]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [pymdownx.superfences, toc: {permalink: true}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            # One entry may describe several arguments, and the types stand in the signatures.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Guides:
      - index.md
      - guides/install.md
      - guides/ops.md
      - guides/classifier.md
      - guides/unfamiliar.md
      - guides/regression.md
      - guides/segmentation.md
      - guides/language_models.md
      - guides/jvp.md
      - guides/choosing.md
      - guides/migrating.md
  - Reference:
      - reference/models.md
      - reference/methods.md
      - reference/coverage.md
      - reference/linearized.md
      - reference/posteriors.md
      - reference/calibration.md
      - reference/predictions.md
      - reference/generation.md
      - reference/loaders.md
      - reference/files.md
      - reference/serving.md
      - reference/precision.md
      - reference/ops.md
      - reference/math.md
      - reference/eve.md
      - reference/gpu.md
  - API:
      - reference/api/index.md
      - reference/api/predictor.md
      - reference/api/prediction.md
      - reference/api/posteriors.md
      - reference/api/generation.md
      - reference/api/ops.md
      - reference/api/engines.md
      - reference/api/nn.md
      - reference/api/baselines.md
      - reference/api/metrics.md
  - Measurements:
      - benchmarks.md
      - Agreement with Monte Carlo: experiments/fidelity.md
      - Many classes: experiments/classes.md
      - Calibration: experiments/calibration.md
      - The last layer: experiments/linearized.md
      - Unfamiliar inputs: experiments/novelty.md
      - The next labels: experiments/acquire.md
      - Language models: experiments/language_models.md
      - Retrieval: experiments/retrieval.md
      - CVP: experiments/cvp.md
      - EVE: experiments/eve.md
      - experiments/data.md
  - Development:
      - architecture.md
      - testing.md
