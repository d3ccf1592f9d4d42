# For app.export, whose output_dir holds nothing but the model.
defaults:
  - inspect
  - _self_

output_dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
