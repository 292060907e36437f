"""What a pickled plan holds: its arguments and its weights, and nothing of one CPU or release.

A record has only built-in values and NumPy arrays, so that no class of ours has to keep its form.
"""

from typing import Any

import attrs

from primdispatch.api.describe import Form, Options
from primdispatch.desc.dtypes import Array
from primdispatch.desc.post_ops import Binary, Eltwise, Sum
from primdispatch.errors import InvalidArguments

FORMAT = 1

_POST_OPS: dict[str, type[Eltwise | Sum | Binary]] = {
    "eltwise": Eltwise,
    "sum": Sum,
    "binary": Binary,
}
_KINDS = {kind: name for name, kind in _POST_OPS.items()}


def write(source: Form, weights: Array, bias: Array | None, options: Options) -> dict[str, Any]:
    post_ops = [(_KINDS[type(op)], attrs.asdict(op)) for op in options.attr["post_ops"]]
    return {
        "format": FORMAT,
        "operation": options.operation,
        "src": tuple(source),
        "weights": weights,
        "bias": bias,
        "keywords": dict(options.keywords),
        "attr": {**options.attr, "post_ops": post_ops},
    }


def check_format(what: str, stored: int, latest: int) -> None:
    if stored != latest:
        raise InvalidArguments(
            f"this {what} was stored in format {stored}, but this release reads up to "
            f"format {latest}: upgrade primdispatch"
        )


def read(record: dict[str, Any]) -> tuple[Form, Array, Array | None, Options]:
    check_format("plan", record["format"], FORMAT)
    post_ops = [_POST_OPS[kind](**fields) for kind, fields in record["attr"]["post_ops"]]
    options = Options(
        record["operation"], record["keywords"], {**record["attr"], "post_ops": post_ops}
    )
    return Form(*record["src"]), record["weights"], record["bias"], options
