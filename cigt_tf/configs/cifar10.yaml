# Our preset for CIFAR-10, and for other small color images. See docs/results.md.
#   python train.py --dataset=cifar10
dataset: cifar10

augment:
  shift: 3
  flip: true
  cutout: 0.25
  mixup: 0.2
  optional: [shift, flip, cutout]

routing:
  weight: 0.1

training:
  epochs: 125
  batch_size: 256
  optimizer: muon
  learning_rate: 0.01
  weight_decay: 0.06
  schedule: one_cycle
  warmup: 0.03

teacher:
  weight: 0.9
  temperature: 4
  duration: 0.4
  layers:
    - {type: conv, filters: 32, norm: true, pool: 2}
    - {type: residual, filters: 32}
    - {type: conv, filters: 64, norm: true, pool: 2}
    - {type: residual, filters: 64}
    - {type: conv, filters: 128, norm: true, pool: 2}
    - {type: residual, filters: 128}
    - {type: max_pool}

network:
  tied: true
  delta_scale: 0.3
  shared_norms: true
  blocks:
    - layers:
        - {type: conv, filters: 32, norm: true, pool: 2}
        - {type: conv, filters: 32, stride: 2, norm: true}
        - {type: residual, filters: 32}
    - units: 4
      router:
        - {type: average_pool, size: 2}
        - {type: dense, width: 32, norm: true}
      layers:
        - {type: conv, filters: 64, norm: true, pool: 2}
        - {type: residual, filters: 64}
        - {type: conv, filters: 128, size: 1, norm: true}
        - {type: max_pool}
