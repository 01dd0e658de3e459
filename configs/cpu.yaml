# A small model on a CPU. The base model, layer, rates and length of training are chosen from the data.
use_cpu: true
