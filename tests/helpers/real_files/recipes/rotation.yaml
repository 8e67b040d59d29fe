# Nothing is rounded, so the export computes what its source does.
apiversion: modelslim_v1
spec:
  process:
    - type: quarot
  dataset: calibration.json
  save:
    - type: ascendv1_saver
