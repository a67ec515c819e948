# A small Faster R-CNN for a few hundred labelled images. Context stages go under `context`.
#   nearfar train recipes/doors-faster-rcnn.yaml --data DOORS/data.yaml --out runs/doors
kind: faster_rcnn
network:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  without: [blocks.4] # it only widens the features for a classifier
pixels: 307200 # 640 × 480
sources:
  yolo: {scale: [0.6, 1.3]}
layout: {width: 384, height: 384, split_rows: 0, split_columns: 0.15, roll: 0}
schedule: {steps: 1100, batch: 6, optimizer: muon, momentum: 0.95, learning_rate: 0.002}
