# The keypoint network as a plain detector. Stages of context go under `context`.
#   nearfar train recipes/doors-keypoint.yaml --data DOORS/data.yaml --out runs/doors
kind: keypoint
network:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  without: [blocks.4] # it only widens the features for a classifier
  widths: {8: 64, 16: 128, 32: 128}
  head: votes
pixels: 442368 # 768 × 576
sources:
  yolo: {scale: [0.55, 1.4]}
layout: {width: 448, height: 448, split_rows: 0.25, split_columns: 0.25, roll: 0}
schedule: {steps: 1500, batch: 28, learning_rate: 0.002, backbone_rate: 0.5}
