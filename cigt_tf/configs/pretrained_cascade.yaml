# One MobileNetV4 at two resolutions. See docs/cascades.md.
#   python train.py --dataset=path/to/photos --config=pretrained_cascade
dataset: path/to/photos

cascade:
  tiers:
    - input_size: 128
    - config: pretrained
