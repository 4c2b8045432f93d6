# From scratch, for a few hundred to a few thousand photographs. See docs/data.md.
#   python train.py --dataset=path/to/photos --config=photos
dataset: path/to/photos

data:
  image_size: 48

augment:
  flip: true
  zoom: 0.65
  color: 0.25
  aliasing: 0.5
  optional: [flip, zoom, color]

routing:
  weight: 0.1

training:
  epochs: 100
  batch_size: 64
  optimizer: muon
  learning_rate: 0.005
  weight_decay: 0.2
  schedule: one_cycle
  warmup: 0.05
  label_smoothing: 0.1

network:
  tied: true
  delta_scale: 0.3
  blocks:
    - layers:
        - {type: conv, filters: 16, norm: true, pool: 2}
        - {type: conv, filters: 32, norm: true, pool: 2}
        - {type: conv, filters: 48, norm: true, pool: 2}
    - units: 2
      router:
        - {type: average_pool}
        - {type: dense, width: 16, norm: true}
      layers:
        - {type: residual, filters: 48}
        - {type: average_pool}
