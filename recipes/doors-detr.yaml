# DETR fine-tuned briefly, at its own learning rate. Context stages go under `context`.
#   nearfar train recipes/doors-detr.yaml --data DOORS/data.yaml --out runs/doors
kind: detr
model: facebook/detr-resnet-50
pixels: 307200 # 640 × 480
sources:
  yolo: {scale: [0.9, 1.2]}
# One crop that nearly always fills the canvas: DETR treats a grey border as padding.
layout: {width: 448, height: 448, split_rows: 0, split_columns: 0, roll: 0}
schedule:
  # Nearly all steps freeze the backbone, which halves their time on a CPU.
  frozen: {steps: 1480, batch: 3}
  steps: 20
  batch: 3
  learning_rate: 0.0001
  backbone_rate: 0.1
  weight_decay: 0.0001
  clip_norm: 0.1
