# Table 2 of the paper. docs/results.md has the figures, and docs/method.md each departure.
#   python train.py --config=fashion_mnist_paper [--variant=thick|slim|random]
dataset: fashion_mnist

routing:
  weight: 0.06
  balance: 2.1
  temperature_decay: 0.1
  warmup: 0.2  # 25 of 125 epochs
  random_share: 0.5

training:
  epochs: 125
  batch_size: 125
  learning_rate: 0.028
  weight_decay: 0.0007
  schedule: steps
  drops: [[0.45, 0.5], [0.7, 0.5], [0.866666, 0.1]]  # at steps 27,000, 42,000 and 52,000

network:
  blocks:
    - layers:
        - {type: conv, filters: 32, size: 5, pool: 2}
    - units: 2
      router:
        - {type: average_pool, size: 4}
        - {type: dense, width: 128, norm: true, relu: false}
      layers:
        - {type: conv, filters: 32, size: 5, pool: 2}
    - units: 4
      router:
        - {type: average_pool, size: 3}
        - {type: dense, width: 128, norm: true, relu: false}
      layers:
        - {type: conv, filters: 32, size: 1, pool: 2}
        - {type: dense, width: 128, dropout: 0.3}
        - {type: dense, width: 64, dropout: 0.3}
  thick:
    - {type: conv, filters: 32, size: 5, pool: 2}
    - {type: conv, filters: 64, size: 5, pool: 2}
    - {type: conv, filters: 128, size: 1, pool: 2}
    - {type: dense, width: 1024, dropout: 0.3}
    - {type: dense, width: 512, dropout: 0.3}
