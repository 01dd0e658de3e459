# The fastest useful model on a CPU, for labels that can be read off the wording (intents, topics).
decision_layer: 2
