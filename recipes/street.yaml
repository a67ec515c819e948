# The first stage of the bundled street model; street-second.yaml goes on from it.
#   nearfar train recipes/street.yaml --data KITTI --data COCO/instances_train.json --out runs/street
kind: keypoint
classes: [person, cyclist, bicycle, motorcycle, car, truck, bus, train]

network:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  without: [blocks.4] # it only widens the features for a classifier
  widths: {8: 64, 16: 128, 32: 128}
  head: votes
pixels: 479232 # 1248 × 384

sources:
  kitti:
    share: 0.75
    scale: [0.7, 1.3]
    absent: {bus: []} # KITTI leaves no large vehicle without a box
  coco:
    share: 0.25
    scale: [0.2, 0.7]
    absent: {cyclist: [bicycle]}

typical_size_m:
  person: [0.75, 1.7]
  bicycle: [1.75, 1.1]
  motorcycle: [2.1, 1.25]
  car: [4.6, 1.65]
  truck: [8.0, 2.8]
  bus: [12.0, 3.5]
  train: [30.0, 4.2]

holdout: 0.06
layout: {width: 384, height: 224, split_rows: 0, split_columns: 0.3, roll: 0.05}
loss: {pairs: 0}
schedule:
  steps: 14000
  batch: 12
  optimizer: muon
  momentum: 0.95
  learning_rate: 0.002
  warmup: 0.02

finish:
  ground: {person: 0.3, cyclist: 0.7, bicycle: 0.7, motorcycle: 0.8, car: 1.9, truck: 3.5, bus: 4.5, train: 7}
