"""The commands' defaults that `--help` shows. They stand here so that showing them imports no torch."""

BENCHMARK_CASES = [
    f'{mode}:{shape}' for mode in ('infer', 'train') for shape in ('8x224x224', '2x512x512', '1x800x1344')
]
BENCHMARK_ROUNDS = 7
WHOLE_MODELS = ('mask-rcnn', 'upernet')  # as a benchmark case's kind, in place of infer or train, or after train-
INTERFACES = ('predictor', 'folder', 'video', 'validation', 'check', 'convert')  # further kinds, beside START_UP
START_UP = 'start-up'
COMPILED = 'compile'  # in a benchmark, it follows a model's name after a +, as a runtime's name may
DEMO_ITERS = 400
CONVERT_ITERS = 1200
