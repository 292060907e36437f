"""The only user of llvmlite: assembly text to an object file, and an object file to an address."""

import functools
import sys
import weakref
from typing import Any

import llvmlite
import llvmlite.binding as binding

from primdispatch.host.isa import Isa
from primdispatch.host.lru import fork_safe_lock
from primdispatch.jit.builder import ENTRY

VERSION: str = llvmlite.__version__

_lock = fork_safe_lock()
_unused: list[tuple[Any, Any]] = []  # libraries that nothing runs any more, with their linkers


@functools.cache
def _machine(isa: Isa) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    triple = binding.get_process_triple()
    # LLVM's own linker for running code reads ELF on Windows.
    target = binding.Target.from_triple(triple + "-elf" * (sys.platform == "win32"))
    return target.create_target_machine(
        cpu=isa.llvm_cpu, features=isa.llvm_features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(source: str, isa: Isa) -> Any:
    machine = _machine(isa)
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The generators unroll and vectorise by themselves. A full pipeline would only take longer.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.run(
        module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return module


def compile_object(source: str, isa: Isa) -> bytes:
    with _lock:
        return bytes(_machine(isa).emit_object(_optimised(source, isa)))


def assembly(source: str, isa: Isa) -> str:
    """The machine code as text, to read while tuning."""
    with _lock:
        return str(_machine(isa).emit_assembly(_optimised(source, isa)))


class Loaded:
    """Runnable code. After this object is gone, the next load frees it.

    A finaliser can run under any lock, so it must not wait for ours: `fork` would deadlock.
    """

    def __init__(self, image: bytes, isa: Isa) -> None:
        with _lock:
            while _unused:
                for part in _unused.pop():  # the library must go before its linker
                    part.close()
            # A linker of its own, because a shared one never gives memory back.
            # JITLink maps code and constants together. The default may put them over 2 GiB
            # apart, on either side of a large array, and then aborts the process.
            linker = binding.create_lljit_compiler(_machine(isa), use_jit_link=True)
            builder = binding.JITLibraryBuilder().add_object_img(image).export_symbol(ENTRY)
            library = builder.link(linker, ENTRY)
            weakref.finalize(self, _unused.append, (library, linker)).atexit = False
        self.address: int = library[ENTRY]
