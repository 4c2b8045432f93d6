# Our preset for Fashion-MNIST. docs/results.md has its accuracy, cost and time.
#   python train.py --dataset=fashion_mnist
dataset: fashion_mnist

augment:
  shift: 1
  flip: true
  cutout: 0.25
  optional: [shift, flip, cutout]

routing:
  weight: 0.1
  exploration: 4

training:
  epochs: 30
  batch_size: 256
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
        - {type: conv, filters: 32, norm: true}
        - {type: conv, filters: 48, stride: 2, norm: true}
    - units: 4
      router:
        - {type: average_pool, size: 2}
        - {type: dense, width: 32, norm: true}
      layers:
        - {type: conv, filters: 64, stride: 2, norm: true}
        - {type: dense, width: 96, norm: true}
