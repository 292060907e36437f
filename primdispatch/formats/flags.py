"""benchdnn's flags, which batch files and the command line share."""

from primdispatch.desc.attr import FPMATH_MODES

# (flags, placeholder, help)
PROBLEM_FLAGS = (
    ("--dt", "TYPE", "one type, or src:weights:dst such as u8:s8:s32 (default: f32)"),
    ("--cfg", "TYPES", "the old form of --dt, such as u8s8u8"),
    ("--dst-dtype", "TYPE", "type of the destination"),
    ("--bia-dt", "TYPE", "add a bias of this type"),
    ("--bia-mask --bia_mask", "MASK", "the axes along which a matmul's bias varies (default: 2)"),
    ("--tag", "TAG", "layout of the source and the destination, such as nhwc (default: any)"),
    ("--stag", "TAG", "layout of the source"),
    ("--wtag", "TAG", "layout of the weights; other than any, they are packed on each call"),
    ("--dtag", "TAG", "layout of the destination"),
    ("--alg", "ALG", "auto (default), direct or wino"),
    ("--dir", "DIR", "FWD_I (default), FWD_D, FWD_B (with a bias), BWD_D, BWD_W or BWD_WB"),
    ("--mb", "SIZE", "batch size, in place of each descriptor's"),
    ("--attr-post-ops --post-ops", "OPS", "such as sum+relu or add:f32:per_oc+clip:0:6"),
    ("--attr-scales", "SCALES", "such as src:common:0.5+wei:per_oc+dst:common:2"),
    ("--attr-zero-points", "POINTS", "such as src:common:128+dst:common:3"),
    ("--attr-fpmath --fpmath", "MODE", ", ".join(FPMATH_MODES)),
)
# Each spelling in a batch file, and the option that it sets.
PROBLEM_OPTIONS = {
    flag[2:]: flags.split()[0][2:] for flags, _, _ in PROBLEM_FLAGS for flag in flags.split()
} | {name: name for name in ("attr-oscale", "attr-deterministic", "strides")}
DRIVERS = {"conv": "convolutions (default)", "deconv": "deconvolutions", "matmul": "matmuls"}
