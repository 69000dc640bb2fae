# The smallest built-in model, on the CPU: shows the whole report on any machine.
cpu: true
memory: 96MiB
model: conformer-tiny
