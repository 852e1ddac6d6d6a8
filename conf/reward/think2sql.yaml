defaults:
  - qatch
components:
  qatch: {weight: 0.85}
  format: {weight: 0.10}
  tag_count: {weight: 0.05}
