default_stage:
  default_modifiers:
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*mlp.gate$']
      scheme: W8A8
      bypass_divisibility_checks: false
      requires_calibration_data: false
