"""Fuzz a reader: python -m support.fuzz descriptor|batch|log [LIBFUZZER OPTIONS].

It needs atheris. Any input must give problems or `InvalidArguments`. Another exception stops the
run, and its input is saved in the current folder.
"""

import contextlib
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["primdispatch"]):
    import primdispatch as pdx
    from primdispatch.cli.problems import case_of
    from primdispatch.formats.batch import read_batch
    from primdispatch.formats.log import read_log

LAYER = "g2mb1_ic4oc6_ih9oh5kh3sh2dh0ph1_iw8ow8kw1sw1dw0pw0"
SEEDS = {
    "descriptor": [LAYER, 'ic3id5oc2kd2pd-1dd1n"layer"', "2x1x3:1x3x4:2x1x4"],
    "batch": [
        f"--dt=f32,bf16 --dir=FWD_B,BWD_WB --tag=axb --mb=0,3 --alg=auto,\\\nwino {LAYER} # one\n",
        "--deconv --cfg=u8s8s32 --attr-scales=src:common:0.5+wei:per_oc "
        f"--attr-zero-points=src:common:2+dst:common {LAYER} --reset --batch=input",
        "--matmul --bia-dt=f32 --bia-mask=2 --wtag=ba --attr-fpmath=bf16 --attr-oscale=common:2 "
        "--attr-post-ops=sum:0.5:1+relu:0.1+add:f32:per_oc+prelu:2 3x4:4x5",
    ],
    "log": [
        "onednn_verbose,v1,info,cpu,runtime:OpenMP,nthr:2\n"
        "onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_training,"
        "src:u8::blocked:acdb::f0 wei:s8:a:blocked:Acdb8a::f0 bia:f32::blocked:a::f0 "
        "dst:s8::blocked:acdb::f0,attr-scales:src0:0+wei:3 attr-zero-points:src0:0 "
        f"attr-post-ops:sum+eltwise_relu+binary_add:f32:2,alg:convolution_direct,{LAYER},0.5\n",
        "dnnl_verbose,exec,cpu,matmul,gemm,undef,src_f32::blocked:ab:f0 wei_f32::blocked:ba:f0 "
        "bia_f32::blocked:ab:f0_mask2 dst_f32::blocked:ab:f0,oscale:2;post_ops:'sum;';,,m2n3k4,1\n",
        "mkldnn_verbose,exec,deconvolution,jit:avx2,backward_data,fsrc:nChw8c fwei:OIhw8i8o "
        "fbia:undef fdst:nchw,alg:deconvolution_direct,mb1_ic4oc6_ih4oh8kh2sh2dh0ph0,1e-2\n",
    ],
}


def descriptor(data: bytes) -> None:
    for kind in (pdx.ConvDesc, pdx.DeconvDesc, pdx.MatmulDesc):
        try:
            desc = kind.parse(data.decode(errors="replace"))
        except pdx.InvalidArguments:
            continue
        assert kind.parse(str(desc)) == desc


def file(read, path: Path, data: bytes) -> None:
    path.write_bytes(data.replace(b"/", b"_"))  # so that it includes no file from elsewhere
    with contextlib.suppress(pdx.InvalidArguments):
        for request in read(str(path), {}).requests[:8]:
            with contextlib.suppress(pdx.InvalidArguments):
                assert case_of(request, pdx.Attr(), False).problem.flops >= 0


def main(reader: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        corpus, path = Path(folder, "corpus"), Path(folder, "input")
        corpus.mkdir()
        for n, seed in enumerate(SEEDS[reader]):
            (corpus / str(n)).write_text(seed)
        read = {"batch": read_batch, "log": read_log}.get(reader)
        target = partial(file, read, path) if read else descriptor
        atheris.Setup([sys.argv[0], str(corpus), "-timeout=10", *options], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
