# Our two Fashion-MNIST presets in a row. See docs/cascades.md.
#   python train.py --config=fashion_mnist_cascade
dataset: fashion_mnist

cascade:
  tiers:
    - config: fashion_mnist_tiny
      network:  # unrouted, because a router would be a fifth of this tier's latency
        blocks:
          - layers:
              - {type: conv, filters: 12, norm: true, pool: 2}
              - {type: conv, filters: 24, stride: 2, norm: true}
              - {type: conv, filters: 32, stride: 2, norm: true}
              - {type: dense, width: 56, norm: true}
    - config: fashion_mnist
