"""Convolutions on the fastest implementation that accepts them, with the reasons on request."""

from primdispatch.api.functions import conv
from primdispatch.api.memory import Memory, reorder
from primdispatch.api.plan import Plan, plan_conv
from primdispatch.api.primitives import Convolution, explain
from primdispatch.core.reason import Reason
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.post_ops import Binary, Eltwise, Sum
from primdispatch.dispatch.report import Report
from primdispatch.dispatch.verdict import Verdict
from primdispatch.errors import InvalidArguments, PerformanceWarning, Unimplemented
from primdispatch.version import __version__

__all__ = [
    "Attr",
    "Binary",
    "ConvDesc",
    "Convolution",
    "Eltwise",
    "InvalidArguments",
    "Memory",
    "MemoryDesc",
    "PerformanceWarning",
    "Plan",
    "Reason",
    "Report",
    "Sum",
    "Unimplemented",
    "Verdict",
    "__version__",
    "conv",
    "explain",
    "plan_conv",
    "reorder",
]
