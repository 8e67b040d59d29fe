default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 8, type: int, symmetric: true, group_size: null, strategy: channel,
            dynamic: false, observer: memoryless_minmax}
          input_activations: {num_bits: 8, type: int, symmetric: false, group_size: null,
            strategy: tensor, dynamic: false, observer: minmax}
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head]
      bypass_divisibility_checks: false
      requires_calibration_data: true
