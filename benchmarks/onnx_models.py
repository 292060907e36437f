"""Two published ONNX models beside ONNX Runtime: `python benchmarks/onnx_models.py minilm|piper`.

It times some lengths that repeat, and then calls that each bring a new one.
"""

import argparse
import statistics
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from primdispatch.onnx import InferenceSession

THREADS = 2
REST_SECONDS = 0.1  # the other's threads spin for a while


def sentence(length):
    ids = np.random.default_rng(length).integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def phonemes(length):
    ids = np.zeros((1, length), "i8")  # a blank follows each
    ids[0, ::2] = [1, *np.random.default_rng(length).integers(14, 60, length // 2 - 1), 2]
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


# The repository, the file, the feeds for a length, the lengths that repeat, and the new ones.
MODELS = {
    "minilm": (
        "Xenova/all-MiniLM-L6-v2",
        "onnx/model.onnx",
        sentence,
        (16, 64, 256),
        range(9, 128, 2),
    ),
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        phonemes,
        (21, 61, 151),
        range(23, 150, 4),
    ),
}


def seconds(session, calls):
    time.sleep(REST_SECONDS)
    times = []
    for feeds in calls:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return times


def show(what, ours, theirs):
    print(f"{what:24}{ours * 1e3:9.1f}{theirs * 1e3:14.1f}{theirs / ours:8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    repository, name, feeds_for, repeated, new = MODELS[parser.parse_args().model]
    file, options = hf_hub_download(repository, name), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    sessions = [kind(file, options) for kind in (InferenceSession, onnxruntime.InferenceSession)]
    print(f"{'milliseconds':24}{'ours':>9}{'ONNX Runtime':>14}{'ratio':>8}")
    for length in repeated:
        calls = [feeds_for(length)] * 5
        ours, theirs = (session.run(None, calls[0])[0] for session in sessions)
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
        rounds = [[statistics.median(seconds(each, calls)) for each in sessions] for _ in range(3)]
        show(f"length {length}", *np.min(rounds, axis=0))
    calls = list(map(feeds_for, np.random.default_rng(0).permutation(new).tolist()))
    for what in (f"{len(calls)} new lengths", "the same again"):
        show(what, *(statistics.mean(seconds(each, calls)) for each in sessions))


if __name__ == "__main__":
    main()
