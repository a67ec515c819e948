# The bundled orderer: simulated scenes and 2.5VRD's pairs, so that it is free for commercial use.
#   nearfar train recipes/orderer-bundled.yaml --data VRD --out runs/orderer
kind: orderer
start: null
same_depth: 3%
simulated: 0.86
turned: 0.12
reframed: true
stated_weight: 1.5
schedule:
  steps: 5000
  batch: 24
  learning_rate: 0.003
  weight_decay: 0.05
  clip_norm: 2
  average: 0.995
  precision: f32
