# The largest built-in model, as if GPU 0 had 24 GiB, with speed perturbation after sampling.
gpu: 0
memory: 24GiB
model: conformer-large
speed_factors: [0.9, 1.1]
options:
  precision: bf16
