apiversion: modelslim_v1
spec:
  process:
  - type: quarot
  dataset: calibration.json
  save:
  - type: ascendv1_saver
metadata:
  config_id: Unknown
  score: 100.0
  label: {}
  verified_model_types: []
  verified_tags: {}
