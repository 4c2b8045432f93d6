# What `python train.py` runs with no flags: a first try, on the bundled 6,000 images.
dataset: fashion_mnist_sample

augment:
  shift: 1
  flip: true
  optional: [shift, flip]

routing:
  weight: 0.2

training:
  epochs: 15
  batch_size: 128
  optimizer: muon
  learning_rate: 0.01
  weight_decay: 0.1
  schedule: one_cycle
  warmup: 0.05
  label_smoothing: 0.1

network:
  tied: true
  delta_scale: 0.3
  blocks:
    - layers:
        - {type: conv, filters: 16, norm: true, pool: 2}
    - units: 2
      router:
        - {type: average_pool, size: 2}
        - {type: dense, width: 16, norm: true}
      layers:
        - {type: conv, filters: 32, norm: true, pool: 2}
    - units: 4
      router:
        - {type: dense, width: 16, norm: true}
      layers:
        - {type: conv, filters: 32, norm: true, pool: 2}
