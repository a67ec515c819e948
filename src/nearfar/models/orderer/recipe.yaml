kind: orderer
start: null
same_depth: 3%
simulated: 0.86
turned: 0.12
stated_weight: 1.5
schedule: {steps: 5000, batch: 24, learning_rate: 0.003, weight_decay: 0.05, clip_norm: 2, average: 0.995, precision: f32, checkpoint_every_s: 60}
