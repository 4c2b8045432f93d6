# Table 3 of the paper, [1,2,2]. At full length it takes days on two cores and has not been run.
#   python train.py --config=cifar10_paper_122 [--variant=thick|slim|random]
dataset: cifar10

augment:
  shift: 4
  flip: true
  split_batch: true

routing:
  weight: 1
  balance: 1
  temperature: 25
  temperature_decay: 0.000225  # 0.9999 at each of 84,000 steps
  warmup: 0.2                  # 350 of 1,750 epochs

training:
  epochs: 1750
  batch_size: 1024
  learning_rate: 0.1
  weight_decay: 0.0005
  schedule: steps
  drops: [[0.542857, 0.1], [0.771428, 0.1]]  # at epochs 950 and 1,350

network:
  blocks:
    - layers:
        - {type: conv, filters: 16, norm: true}
        - {type: residual, filters: 16, repeat: 9}
    - units: 2
      router:
        - {type: max_pool, size: 4}
        - {type: residual, filters: 16, repeat: 3, cbam: true}
        - {type: average_pool, size: 4}
        - {type: dense, width: 128, norm: true, relu: false}
      layers:
        - {type: residual, filters: 12, repeat: 9}
        - {type: residual, filters: 16, repeat: 18, stride: 2}
    - units: 2
      router:
        - {type: max_pool, size: 4}
        - {type: residual, filters: 16, repeat: 3, cbam: true}
        - {type: average_pool, size: 2}
        - {type: dense, width: 128, norm: true, relu: false}
      layers:
        - {type: residual, filters: 16, repeat: 18, stride: 2}
        - {type: average_pool}
  thick:
    - {type: conv, filters: 16, norm: true}
    - {type: residual, filters: 16, repeat: 18}
    - {type: residual, filters: 32, repeat: 18, stride: 2}
    - {type: residual, filters: 64, repeat: 18, stride: 2}
    - {type: average_pool}
