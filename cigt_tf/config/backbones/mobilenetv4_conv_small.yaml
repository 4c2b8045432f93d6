# MobileNetV4-Conv-Small (Qin et al., 2024), trained on ImageNet-1k by timm.
name: timm/mobilenetv4_conv_small.e2400_r224_in1k
license: Apache-2.0
revision: 331fb803779522b685cf942e15f914fb6741c1eb
sha256: 7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4
pixel_mean: [123.675, 116.28, 103.53]
pixel_std: [58.395, 57.12, 57.375]

# The names of a convolution's kernel and of its norm. {} is the layer's `weights`.
weight_names:
  conv: ["{}.conv", "{}.bn1"]
  start: ["{}.dw_start.conv", "{}.dw_start.bn"]
  expand: ["{}.pw_exp.conv", "{}.pw_exp.bn"]
  middle: ["{}.dw_mid.conv", "{}.dw_mid.bn"]
  project: ["{}.pw_proj.conv", "{}.pw_proj.bn"]

stages:
  - - {weights: [conv_stem, bn1], type: conv, filters: 32, stride: 2, norm: true, symmetric: true}
    - {weights: blocks.0.0, type: conv, filters: 32, stride: 2, norm: true, symmetric: true}
    - {weights: blocks.0.1, type: conv, filters: 32, size: 1, norm: true}
  - - {weights: blocks.1.0, type: conv, filters: 96, stride: 2, norm: true, symmetric: true}
    - {weights: blocks.1.1, type: conv, filters: 64, size: 1, norm: true}
  - - {weights: blocks.2.0, type: bottleneck, filters: 96, width: 192, start: 5, middle: 5, stride: 2}
    - {weights: blocks.2.1, type: bottleneck, filters: 96, width: 192, middle: 3}
    - {weights: blocks.2.2, type: bottleneck, filters: 96, width: 192, middle: 3}
    - {weights: blocks.2.3, type: bottleneck, filters: 96, width: 192, middle: 3}
    - {weights: blocks.2.4, type: bottleneck, filters: 96, width: 192, middle: 3}
    - {weights: blocks.2.5, type: bottleneck, filters: 96, width: 384, start: 3}
  - - {weights: blocks.3.0, type: bottleneck, filters: 128, width: 576, start: 3, middle: 3, stride: 2}
    - {weights: blocks.3.1, type: bottleneck, filters: 128, width: 512, start: 5, middle: 5}
    - {weights: blocks.3.2, type: bottleneck, filters: 128, width: 512, middle: 5}
    - {weights: blocks.3.3, type: bottleneck, filters: 128, width: 384, middle: 5}
    - {weights: blocks.3.4, type: bottleneck, filters: 128, width: 512, middle: 3}
    - {weights: blocks.3.5, type: bottleneck, filters: 128, width: 512, middle: 3}
  - - {weights: blocks.4.0, type: conv, filters: 960, size: 1, norm: true}
    - {type: average_pool}
    # Orthogonalizing this kernel's update would take twice as long as the rest of a Muon step.
    - {weights: [conv_head, norm_head], type: conv, filters: 1280, size: 1, norm: true, trainable: false}
