# Semantic fusion alone on a frozen DETR, as in the paper's section 5.4.
#   nearfar train recipes/gmc-detr-frozen.yaml --data COCO/instances_train.json --out runs/fused
kind: detr
model: facebook/detr-resnet-50
frozen: true
context:
  semantic: {vectors: glove.6B.300d.txt}
pixels: 307200 # 640 × 480
sources:
  coco: {scale: [1, 1.15]}
# Crops fill the canvas and keep their colours, or the fusion would learn to undo the difference.
layout: {width: 448, height: 448, split_rows: 0, split_columns: 0, roll: 0, stretch: 0}
appearance: {brightness: 0, contrast: 0, saturation: 0, tint: 0, gamma: 0, blur: 0, noise: 0}
holdout: 0.02
schedule: {steps: 200, batch: 4, learning_rate: 0.0005, weight_decay: 0.0001, clip_norm: 0.1}
