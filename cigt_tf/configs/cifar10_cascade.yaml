# Two trellises, and then the unrouted network that teaches both. See docs/cascades.md.
#   python train.py --config=cifar10_cascade
dataset: cifar10

augment:
  shift: 3
  flip: true
  cutout: 0.25
  optional: [shift, flip, cutout]

training:
  epochs: 80
  batch_size: 256
  optimizer: muon
  learning_rate: 0.01
  weight_decay: 0.06
  schedule: one_cycle
  warmup: 0.03

network:
  blocks:
    - layers:
        - {type: conv, filters: 32, norm: true, pool: 2}
        - {type: residual, filters: 32}
        - {type: conv, filters: 64, norm: true, pool: 2}
        - {type: residual, filters: 64}
        - {type: conv, filters: 128, norm: true, pool: 2}
        - {type: residual, filters: 128}
        - {type: max_pool}

cascade:
  distill: true
  tiers:
    - config: cifar10
      training: {epochs: 50}
      network:
        blocks:
          - layers:
              - {type: conv, filters: 16, norm: true, pool: 2}
              - {type: conv, filters: 24, stride: 2, norm: true}
              - {type: conv, filters: 24, norm: true}
          - units: 4
            router:
              - {type: average_pool, size: 2}
              - {type: dense, width: 24, norm: true}
            layers:
              - {type: conv, filters: 48, stride: 2, norm: true}
              - {type: conv, filters: 64, norm: true}
              - {type: max_pool}
    - config: cifar10
      training: {epochs: 50}
    - {}
