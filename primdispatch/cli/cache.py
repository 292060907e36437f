"""`primdispatch cache`."""

import contextlib
from argparse import Namespace

from primdispatch.cli import output
from primdispatch.host.store import KERNELS, TUNING, Store, root
from primdispatch.units import counted, size


def run(args: Namespace) -> int:
    stores, status = {}, 0
    for store in (KERNELS, TUNING):
        before = sizes = _record_sizes(store)
        if args.clear in (store.name, "all"):
            store.shrink(0)
            if sizes := _record_sizes(store):
                output.complain(f"could not delete {len(sizes)} of the records in {store.folder}")
                status = 1
        stores[store.name] = {
            "records": len(sizes),
            "bytes": sum(sizes),
            "max_bytes": store.max_bytes,
            "deleted": len(before) - len(sizes),
        }
    if args.json:
        output.show_json("cache", folder=root(), **stores)
        return status
    output.show(str(root()))
    for name, found in stores.items():
        records = counted(found["records"], "record")
        deleted = f" ({found['deleted']:,} deleted)" if found["deleted"] else ""
        used = f"{size(found['bytes'])} of at most {size(found['max_bytes'])}"
        output.show(f"  {name:<9}{records}, {used}{deleted}")
    return status


def _record_sizes(store: Store) -> list[int]:
    sizes = []
    for path in store.folder.glob("*.record"):
        with contextlib.suppress(OSError):  # another process may have deleted it
            sizes.append(path.stat().st_size)
    return sizes
