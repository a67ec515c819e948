# A detector for COCO's 80 classes, which the bundled orderer orders. About 18 hours of two AVX2 cores.
#   nearfar train recipes/everyday.yaml --out runs/everyday --data coco_small=COCO/small/data.yaml \
#     --data coco_full=COCO/full/data.yaml --data voc=VOC2012
# coco_full has 10,019 images of train2017 at their own size; coco_small has the rest, 256 px on the short side.
kind: keypoint

network:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  without: [blocks.4] # it only widens the features for a classifier
  widths: {8: 96, 16: 128, 32: 192}
  blocks: {16: 3, 32: 4}
  bottom_up: true
  separate_towers: true
  head: votes
pixels: 196608 # 512 × 384

# First, mosaics on small canvases, about the scale at which the small images are stored.
sources:
  coco_small: {share: 0.82, scale: [0.42, 1.05], holdout: 0}
  coco_full: {share: 0.13, scale: [0.5, 1.3], holdout: 0.03}
  voc: {share: 0.05, scale: [0.45, 1.2], holdout: 0.04}
layout: {width: 384, height: 320, split_rows: 0.45, split_columns: 0.55, stretch: 0.15, roll: 0.04, roll_deg: 12}
appearance: {brightness: 0.35, contrast: 0.3, saturation: 0.5, tint: 0.05, gamma: 0.3, noise: 12}

# Then single images, about the size at which the model predicts, with large objects uncropped.
stages:
  - start_fraction: 0.88
    layout: {width: 512, height: 416, split_rows: 0, split_columns: 0, stretch: 0.08, roll: 0}
    sources:
      coco_small: {share: 0.62, scale: [0.7, 1.1]}
      coco_full: {share: 0.3, scale: [0.75, 1.2]}
      voc: {share: 0.08, scale: [0.7, 1.1]}

schedule:
  steps: 32000
  batch: 16
  optimizer: muon
  momentum: 0.95
  learning_rate: 0.002
  final_learning_rate: 0.00005
  warmup: 0.004
  average: 0.998

finish:
  decoding: {nms_iou: 0.6, cross_class_nms_iou: 0.9, summed_classes: 1}
