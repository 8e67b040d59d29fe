# Static activations with an offset, after smoothing that shifts the norms' outputs.
apiversion: modelslim_v1
spec:
  process:
    - type: iter_smooth
      symmetric: false
      enable_subgraph_type: [norm-linear]
    - type: linear_quant
      qconfig:
        act: {scope: per_tensor, dtype: int8, symmetric: false, method: minmax}
        weight: {scope: per_channel, dtype: int8, symmetric: true, method: minmax}
  dataset: calibration.json
  save:
    - type: ascendv1_saver
