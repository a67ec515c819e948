# GMC-T as in the paper's section 5.2, for its storefront set. The paper names no optimiser and no
# batch size, so these are DETR's own. So is the learning rate: the paper's is fifty times higher.
#   nearfar train recipes/gmc-detr.yaml --data DATASET --out runs/gmc-t \
#     --set context.semantic.vectors=GLOVE/glove.6B.300d.txt
kind: detr
model: facebook/detr-resnet-50
context: {preset: storefront}
pixels: 853333 # 1067 × 800
sources:
  yolo: {scale: [0.9, 1.3]}
  coco: {scale: [0.9, 1.3]}
layout: {width: 800, height: 800, split_rows: 0, split_columns: 0, roll: 0}
schedule:
  epochs: 120 # the paper uses 200 for pedestrians
  batch: 4
  learning_rate: 0.0001 # the paper: 0.005
  backbone_rate: 0.1 # the paper: 1
  weight_decay: 0.0001
  clip_norm: 0.1
