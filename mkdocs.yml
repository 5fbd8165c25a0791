site_name: abstract_api
site_description: Write model code once and run it on any backend, with the same answer.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: generators/
hooks: [docs/generators/site_hooks.py]
extra_css: [site.css]

theme:
  name: material
  font: false # The default fonts come from another host.
  icon:
    logo: material/layers-triple
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: { icon: material/weather-night, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: { icon: material/weather-sunny, name: Switch to light }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s\-.,:()\[\]="/]+' # So that `adamw` finds `ab.optim.adamw`.
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends, conformance]
          options:
            docstring_style: null
            extensions: [docs/generators/signatures.py]
            filters: ["!^_", "^__call__$"]
            group_by_category: false
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - guide/switching.md
      - performance.md
      - Changelog: repository/CHANGELOG.md
  - Guide:
      - Basics:
          - guide/tensors.md
          - guide/gradients.md
          - guide/jit.md
          - guide/control-flow.md
          - guide/random.md
          - guide/science.md
      - Models:
          - guide/models.md
          - guide/language-models.md
          - guide/training.md
          - guide/checkpoints.md
          - guide/pretrained.md
          - guide/from-torch.md
          - guide/from-onnx.md
      - Deploying:
          - guide/graphs.md
          - guide/onnx.md
          - guide/torch.md
          - guide/libraries.md
      - Hardware:
          - guide/cpu.md
          - guide/gpu.md
          - guide/jax.md
          - guide/mlx.md
          - guide/multi-device.md
          - guide/distributed.md
          - guide/remote.md
          - guide/sharding.md
      - Finding problems:
          - guide/debugging.md
          - guide/profiling.md
          - guide/memory.md
  - Extending:
      - extending/backends.md
      - extending/lazy-backends.md
      - extending/conformance.md
      - extending/ops.md
      - extending/ir.md
      - extending/builder.md
  - Internals:
      - internals/architecture.md
      - internals/design.md
      - internals/jit.md
      - internals/compiler.md
      - internals/native.md
      - internals/glossary.md
      - Contributing: repository/CONTRIBUTING.md
  - Reference:
      - reference/index.md
      - API:
          - reference/api/tensor.md
          - reference/api/arrays.md
          - reference/api/linalg.md
          - reference/api/fft.md
          - reference/api/special.md
          - reference/api/transforms.md
          - reference/api/tree.md
          - reference/api/nn.md
          - reference/api/optim.md
          - reference/api/random.md
          - reference/api/files.md
          - reference/api/distributed.md
          - reference/api/tools.md
          - reference/api/errors.md
      - API for plugins:
          - reference/api/interfaces.md
          - reference/api/backend.md
          - reference/api/ir.md
          - reference/api/conformance.md
      - Specifications:
          - reference/semantics.md
          - reference/primitives.md
          - reference/file-formats.md
          - reference/conformance-checks.md
          - reference/backends.md
