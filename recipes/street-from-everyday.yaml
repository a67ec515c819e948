# The model of everyday.yaml, fine-tuned on road users, with depth from KITTI.
#   nearfar train recipes/street-from-everyday.yaml --out runs/street --data kitti=KITTI \
#     --data bdd=BDD/data.yaml --data coco_full=COCO/full/data.yaml --data coco_small=COCO/small/data.yaml
kind: keypoint
start: runs/everyday
classes: [person, cyclist, bicycle, motorcycle, car, truck, bus, train]

# It predicts on 2.4 times as many pixels as everyday, so its pyramid is lighter.
network:
  widths: {8: 64, 16: 128, 32: 128}
  blocks: {}
  bottom_up: false
  separate_towers: false
pixels: 479232 # 1248 × 384

sources:
  kitti:
    share: 0.36
    scale: [0.65, 1.5]
    holdout: 0.06
    absent: {bus: []} # KITTI labels every large vehicle
  bdd:
    share: 0.3
    scale: [0.7, 1.5]
    holdout: 0.04
    rename: {rider: person} # its box excludes the bicycle, unlike KITTI's cyclist
    absent: {cyclist: [bicycle]}
  # Unbalanced, so that the many images without a road user supply negatives.
  coco_full:
    share: 0.12
    scale: [0.3, 1.2]
    balanced: false
    holdout: 0.03
    absent: {cyclist: [bicycle]}
  coco_small:
    share: 0.22
    scale: [0.28, 0.9]
    balanced: false
    holdout: 0
    absent: {cyclist: [bicycle]}

typical_size_m:
  person: [0.75, 1.7]
  bicycle: [1.75, 1.1]
  motorcycle: [2.1, 1.25]
  car: [4.6, 1.65]
  truck: [8.0, 2.8]
  bus: [12.0, 3.5]
  train: [30.0, 4.2]

layout: {width: 384, height: 320, split_rows: 0.55, split_columns: 0.25, roll: 0.2, blend: 0.1}
loss: {pairs: 0}
schedule:
  steps: 16000
  batch: 16
  optimizer: muon
  momentum: 0.95
  learning_rate: 0.002
  final_learning_rate: 0.00003
  warmup: 0.02
  average: 0.998

finish:
  decoding: {nms_iou: 0.55, cross_class_nms_iou: 0.6, summed_classes: 2}
  ground: {person: 0.3, cyclist: 0.7, bicycle: 0.7, motorcycle: 0.8, car: 1.9, truck: 3.5, bus: 4.5, train: 7}
