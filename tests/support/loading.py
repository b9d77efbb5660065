from autotune.data import load_batches


def load_samples(data, inputs, profile):
    return load_batches(data, inputs, profile)[0]
