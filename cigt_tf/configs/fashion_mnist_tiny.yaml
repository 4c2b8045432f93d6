# Fashion-MNIST at a sixteenth of the paper's cost. See docs/results.md.
#   python train.py --config=fashion_mnist_tiny
dataset: fashion_mnist

augment:
  shift: 1
  flip: true
  optional: [shift, flip]

routing:
  weight: 0.1
  exploration: 4

training:
  epochs: 30
  batch_size: 512
  optimizer: muon
  learning_rate: 0.015
  weight_decay: 0.1
  schedule: one_cycle
  warmup: 0.05
  label_smoothing: 0.1

network:
  tied: true
  delta_scale: 0.3
  blocks:
    - layers:
        - {type: conv, filters: 12, norm: true, pool: 2}
        - {type: conv, filters: 24, stride: 2, norm: true}
    - units: 4
      router:
        - {type: average_pool, size: 2}
        - {type: dense, width: 24, norm: true}
      layers:
        - {type: conv, filters: 32, stride: 2, norm: true}
        - {type: dense, width: 56, norm: true}
