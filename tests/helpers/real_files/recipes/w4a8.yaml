# As the tool's own recipes for MoE models, but with the first layer's attention in 4 bits too.
apiversion: modelslim_v1
spec:
  process:
    - type: linear_quant
      qconfig:
        act: {scope: per_token, dtype: int8, symmetric: true, method: minmax}
        weight: {scope: per_channel, dtype: int4, symmetric: true, method: ssz}
      include: ["*mlp.experts*", "*layers.0.self_attn*"]
    - type: linear_quant
      qconfig:
        act: {scope: per_token, dtype: int8, symmetric: true, method: minmax}
        weight: {scope: per_channel, dtype: int8, symmetric: true, method: minmax}
      include: ["*layers.1.self_attn*"]
  dataset: calibration.json
  save:
    - type: ascendv1_saver
