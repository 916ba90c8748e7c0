site_name: tensorkeep
site_description: Fast, crash-safe PyTorch checkpoints that resume bit for bit
site_dir: build/site
# So that the site also opens from a folder, with no server.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The theme would fetch its fonts from Google.
  font: false
  features: [content.code.copy, navigation.expand, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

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
          paths: [src]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "^__getitem__$", "!^select$"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Your own loop:
          - Resume a run: resume.md
          - Data loaders: data.md
          - Check a script: check.md
          - Rescue after a crash: rescue.md
          - Day to day: runs.md
          - Many ranks: ranks.md
          - GPUs: gpu.md
          - Special tensors: tensors.md
      - Frameworks:
          - Hugging Face: huggingface.md
          - Accelerate: accelerate.md
          - Lightning: lightning.md
          - DeepSpeed: deepspeed.md
          - DCP: dcp.md
          - Other tools' checkpoints: foreign.md
      - Storage:
          - Roots on a disk: roots.md
          - Buckets and mirrors: storage.md
          - Smaller checkpoints: size.md
          - Peers and replicas: peers.md
          - Wire and experts: wire.md
  - Reference and internals:
      - API: api.md
      - Command line: cli.md
      - Performance: performance.md
      - Reliability: reliability.md
      - Format: format.md
      - Architecture: architecture.md
