# SFBR-PSortNet as its paper describes it. It needs a GPU.
#   nearfar train recipes/psortnet.yaml --data KITTI --out runs/psortnet
# Values marked * are not in the paper.
kind: keypoint

network:
  backbone: resnet50.a1_in1k
  decoder: deconvolution
  widths: {16: 256, 8: 128, 4: 64}
  head: heatmap
pixels: 262144 # 512 × 512

# With all 7,481 frames of KITTI, random-train is the paper's kind of split; evaluate on random-test.
# It puts neighbouring frames on both sides, so its scores are higher than those on other drives.
split: train
sources:
  kitti: {scale: [0.55, 1.4], balanced: false} # scale*
layout:
  width: 512
  height: 512
  split_rows: 0
  split_columns: 0
  flip: 0.5
  roll: 0.5 # *
  roll_deg: 10
appearance: {gamma: 0, blur: 0, noise: 0} # colour jitter only

loss: {classes: 1, offset: 1, size: 0.1, pairs: 1, depth: 0} # CenterNet's weights*
schedule:
  frozen: {epochs: 100, batch: 8}
  epochs: 300
  batch: 4
  optimizer: adamw
  weight_decay: 0 # which makes it Adam
  learning_rate: 0.0005
  final_learning_rate: 0.000005
  plateau: {factor: 0.5, every: 0.015} # halved after five epochs without gain*
  warmup: 0
  clip_norm: 1000000
  average: 0

# T = 1.5, and with it G = 10.
finish: {same_depth: 1.5, int8: false}
