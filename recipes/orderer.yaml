# Fits the bundled orderer to your own depths or pairs, in a few minutes on one core.
#   nearfar train recipes/orderer.yaml --data DATASET --out DIR
kind: orderer
start: orderer
# The model's default tolerance, and what "same depth" means in your pairs. 2.5m suits streets.
same_depth: 3%
# Simulated scenes keep what your data may not show: other cameras, and the use of their height.
simulated: 0.3
turned: 0.1
schedule:
  steps: 600
  batch: 16
  learning_rate: 0.0007
  weight_decay: 0.1
  clip_norm: 2
  average: 0.99
  precision: f32
