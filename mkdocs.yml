site_name: xeus-distributed
site_dir: build/manual
hooks: [tools/manual_links.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: [index.md, install.md, tutorial.md, split.md]
  - Fine-tune: [fine-tuning.md, frameworks.md, curves.md, gpus.md]
  - Run inference: [map.md]
  - Search: [functions.md, interactive.md]
  - Run long: [long-runs.md, recovery.md, background.md, runs.md]
  - Use a cluster: [clusters.md]
  - Look things up:
      - reference.md
      - troubleshooting.md
      - names.md
      - libraries.md
      - output.md
      - diagnosis.md
      - standby.md
      - migrating.md
      - comparison.md
      - performance.md
      - reliability.md
      - architecture.md
