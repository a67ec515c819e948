# GMC-C as in the paper's section 5.2, for its storefront set. The paper starts from weights trained
# on COCO and this from ImageNet's. It states no batch size.
#   nearfar train recipes/gmc-faster-rcnn.yaml --data DATASET --out runs/gmc-c \
#     --set context.semantic.vectors=GLOVE/glove.6B.300d.txt
kind: faster_rcnn
context: {preset: storefront}
network:
  backbone: resnet50.a1_in1k
  width: 256
  hidden: 1024
  anchors: {4: [24, 32], 8: [48, 64], 16: [96, 128], 32: [256, 512]}
  ratios: [0.5, 1, 2]
  proposals: 512
pixels: 853333 # 1067 × 800
layout: {width: 1056, height: 800, split_rows: 0, split_columns: 0, roll: 0}
schedule:
  epochs: 40 # the paper uses 60 for pedestrians and 50 for COCO
  batch: 4
  optimizer: sgd
  momentum: 0.95
  learning_rate: 0.005
  decay: {factor: 0.25, every: 0.2} # every 8 epochs
  weight_decay: 0.0001
  average: 0
