# The default for directories and tables: a fine-tuned MobileNetV4. See docs/pretrained.md.
#   python train.py --dataset=path/to/photos
dataset: path/to/photos

data:
  image_size: 224

augment:
  flip: true
  zoom: 0.5
  aliasing: 0.3
  optional: [flip, zoom]

training:
  epochs: 6
  max_images: 150000
  batch_size: 32
  optimizer: muon
  learning_rate: 0.001
  schedule: one_cycle
  warmup: 0.1
  label_smoothing: 0.1

network:
  unknown_score: true
  backbone:
    name: timm/mobilenetv4_conv_small.e2400_r224_in1k
    frozen_stages: 3
