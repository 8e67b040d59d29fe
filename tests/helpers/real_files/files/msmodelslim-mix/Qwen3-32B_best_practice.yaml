apiversion: modelslim_v0
spec:
  anti_cfg:
    anti_method: m4
  calib_cfg:
    w_bit: 8
    a_bit: 8
    mm_tensor: false
    pdmix: true
    disable_names:
    - lm_head
    - model.layers.1.mlp.gate_proj
    - model.layers.1.mlp.down_proj
  calib_dataset: calibration.json
  calib_save_params:
    part_file_size: 4
metadata:
  config_id: Unknown
  score: 100.0
  label: {}
  verified_model_types: []
  verified_tags: {}
