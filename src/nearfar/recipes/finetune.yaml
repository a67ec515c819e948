# Fine-tunes street on your own images, classes and pairs. docs/pairs.md walks through it.
#   nearfar train finetune --data export.json --out runs/mine
kind: keypoint
start: street

holdout: 0.15
layout: {width: 512, height: 320, split_rows: 0, split_columns: 0, roll: 0.05, whole_pair: 0.7}
loss: {pairs: 0.1}
schedule:
  steps: 600
  batch: 8
  learning_rate: 0.0005
  backbone_rate: 0.3
  warmup: 0.05
  average: 0.99

finish: {same_depth: fitted}
