"""Time plans in f16 and bf16 beside the same plans in f32, taking turns: half.py."""

import functools

import ml_dtypes
import numpy as np

import primdispatch as pdx
from primdispatch.host.cpu import cpu_name
from primdispatch.tuning.timing import Contender, Effort, race

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
EFFORT = Effort(rounds=40, turn_seconds=0.03, patience_seconds=1)
# The planner, the shapes of the nhwc source and of the weights, and the window.
LAYERS = {
    "upscale": (pdx.plan_conv_transpose, (1, 360, 640, 36), (36, 4, 3, 3), {"stride": 3}),
    "1x1": (pdx.plan_conv, (1, 56, 56, 256), (128, 256, 1, 1), {}),
    "3x3": (pdx.plan_conv, (1, 56, 56, 64), (64, 64, 3, 3), {"padding": 1}),
    "depthwise": (pdx.plan_conv, (1, 56, 56, 128), (128, 1, 3, 3), {"padding": 1, "groups": 128}),
}

if __name__ == "__main__":
    print(cpu_name())
    rng = np.random.default_rng(0)
    for name, (planner, src_shape, weights_shape, window) in LAYERS.items():
        contenders = {}
        for short, dtype in TYPES.items():
            x, w = (rng.standard_normal(s).astype(dtype) for s in (src_shape, weights_shape))
            plan = planner(x, w, layout="nhwc", **window)
            contenders[short] = Contender(functools.partial(plan, x, plan(x)), 0, own_threads=True)
        times = race(contenders, EFFORT)
        f32 = times.pop("f32")
        shares = (f"{short} {seconds / f32:.2f}" for short, seconds in times.items())
        print(f"  {name:10} f32 {f32 * 1e3:6.3f} ms, of which", ", ".join(shares))
