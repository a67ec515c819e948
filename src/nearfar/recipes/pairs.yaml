# The small backbone from pair labels alone. KITTI's depths only say which of two objects is nearer.
#   nearfar train recipes/pairs.yaml --data KITTI --out runs/pairs
kind: keypoint

network:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  without: [blocks.4] # it only widens the features for a classifier
  widths: {8: 64, 16: 128, 32: 128}
  head: votes
pixels: 479232 # 1248 × 384

sources:
  kitti: {scale: [0.7, 1.2]}

holdout: 0.06
# A pair is supervised only if one crop has both objects, so crops are wide and unsplit.
layout: {width: 896, height: 256, split_rows: 0, split_columns: 0, roll: 0}
loss: {depth: 0, pairs: 0.3}
schedule:
  steps: 3000
  batch: 4
  optimizer: muon
  momentum: 0.95
  learning_rate: 0.002
  warmup: 0.02

# Pairs do not fix the scale of the ordering values, so T is fitted on the held-out drives.
finish: {same_depth: fitted}
