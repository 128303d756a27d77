site_name: xeus-distributed
site_dir: build/manual
hooks: [tools/manual_links.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: [index.md, install.md, hosted.md, tutorial.md, choosing.md, split.md]
  - Fine-tune: [fine-tuning.md, frameworks.md, gpus.md]
  - Predict and search: [map.md, interactive.md, functions.md]
  - Run long: [long-runs.md, recovery.md, background.md, runs.md]
  - Use a cluster: [clusters.md]
  - Watch and debug: [output.md, diagnosis.md, troubleshooting.md]
  - Look things up:
      - reference.md
      - names.md
      - libraries.md
      - standby.md
      - comparison.md
      - performance.md
      - reliability.md
      - architecture.md
