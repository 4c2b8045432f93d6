# Our preset for MNIST, and for other small grayscale images: it never mirrors them.
# docs/results.md has its accuracy and cost.
#   python train.py --dataset=mnist
dataset: mnist

augment:
  shift: 2
  optional: [shift]

routing:
  weight: 0.1
  exploration: 5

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
        - {type: dense, width: 16, norm: true}
      layers:
        - {type: conv, filters: 48, stride: 2, norm: true}
        - {type: dense, width: 64, norm: true}
