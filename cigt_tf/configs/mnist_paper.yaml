# Table 1 of the paper. docs/results.md has the figures, and docs/method.md each departure.
#   python train.py --config=mnist_paper [--variant=thick|slim|random]
dataset: mnist

routing:
  weight: 0.075
  balance: 6.5
  temperature_decay: 0.1
  random_share: 0.8

training:
  epochs: 100
  batch_size: 125
  learning_rate: 0.1
  weight_decay: 0.0005
  schedule: steps
  drops: [[0.3125, 0.5], [0.625, 0.5], [0.833333, 0.1]]  # at steps 15,000, 30,000 and 40,000

network:
  blocks:
    - layers:
        - {type: conv, filters: 20, size: 5, pool: 2}
    - units: 2
      router:
        - {type: average_pool, size: 7}
        - {type: dense, width: 16, norm: true, relu: false}
      layers:
        - {type: conv, filters: 15, size: 5, pool: 2}
    - units: 4
      router:
        - {type: average_pool, size: 3}
        - {type: dense, width: 16, norm: true, relu: false}
      layers:
        - {type: dense, width: 25}
  thick:
    - {type: conv, filters: 20, size: 5, pool: 2}
    - {type: conv, filters: 50, size: 5, pool: 2}
    - {type: dense, width: 500}
