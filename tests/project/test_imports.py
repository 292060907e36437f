"""What importing the library loads."""

from support.processes import run_python


def test_importing_and_explaining_load_no_extra_nor_scipy():
    loaded = run_python("""
        import sys, primdispatch as pdx
        str(pdx.explain(pdx.ConvDesc.parse("ic4oc4ih256kh31")))
        print(*sys.modules)
    """).split()
    assert "primdispatch" in loaded
    assert not {"scipy", "llvmlite", "torch", "matplotlib", "ml_dtypes"} & set(loaded)


def test_without_llvmlite_generated_entries_say_what_to_install():
    printed = run_python("""
        import sys
        sys.modules["llvmlite"] = None
        import numpy as np, primdispatch as pdx
        x = np.ones((1, 16, 9, 9), "float32")
        plan = pdx.plan_conv(x, np.ones((16, 16, 3, 3)))
        print(plan(x).mean())
        for verdict in plan.explain().verdicts:
            fixes = [reason.fix for reason in verdict.reasons if reason.code == "extra"]
            print(verdict.impl.endswith(("numpy", "scipy")) or "[jit]" in fixes[0])
    """).split()
    assert set(printed) == {"144.0", "True"}
