# The bundled street model: street.yaml, trained on with taller canvases, closer people and more roll.
#   nearfar train recipes/street-second.yaml --data KITTI --data COCO/instances_train.json --out runs/second
kind: keypoint
start: runs/street
classes: [person, cyclist, bicycle, motorcycle, car, truck, bus, train]

sources:
  kitti:
    share: 0.7
    scale: [0.7, 1.4]
    absent: {bus: []} # KITTI leaves no large vehicle without a box
  coco:
    share: 0.3
    scale: [0.25, 1.0]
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
layout: {width: 384, height: 320, split_rows: 0.4, split_columns: 0.2, roll: 0.2}
loss: {pairs: 0}
schedule:
  steps: 13000
  batch: 8
  optimizer: muon
  momentum: 0.95
  learning_rate: 0.0014
  warmup: 0.02

finish:
  ground: {person: 0.3, cyclist: 0.7, bicycle: 0.7, motorcycle: 0.8, car: 1.9, truck: 3.5, bus: 4.5, train: 7}
