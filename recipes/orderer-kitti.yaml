# The bundled orderer, specialised to KITTI's camera. Its weights are for non-commercial use.
#   nearfar train recipes/orderer-kitti.yaml --data kitti --out DIR
kind: orderer
start: orderer
same_depth: 2.5m
simulated: 0.1
turned: 0
schedule:
  steps: 400
  batch: 16
  learning_rate: 0.0007
  weight_decay: 0.1
  clip_norm: 2
  average: 0.99
  precision: f32
