apiversion: modelslim_v0
spec:
  anti_cfg:
    anti_method: m4
  calib_cfg:
    w_bit: 8
    a_bit: 8
    mm_tensor: false
    disable_names:
    - model.layers.0.mlp.gate
    - model.layers.1.mlp.gate
  calib_params:
    mix_cfg:
      '*.mlp.*': w8a8_dynamic
      '*': w8a8
  calib_dataset: calibration.json
  calib_save_params:
    part_file_size: 4
metadata:
  config_id: Unknown
  score: 100.0
  label: {}
  verified_model_types: []
  verified_tags: {}
