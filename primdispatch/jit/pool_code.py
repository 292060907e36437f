"""The thread pool's loops. They are generated code, so they run without the GIL.

Each thread has a slot with a run of tasks. It takes its own from the front, so that repeated calls
find their data in the same core's cache, and then steals from the back of the others'. The caller
is thread 0. It waits for tasks, not for workers, so a worker that wakes late delays nobody.

A reversible job takes each run in the direction opposite to the job before it. It so starts on the
rows that the previous layer wrote last, which are still in that core's cache.

An OpenMP team can stand in for the workers. It has a pool's words to itself, and shares out the
tasks in the same way.
"""

import attrs
import numpy as np

from primdispatch.arrays.buffers import address
from primdispatch.core.counting import CACHE_LINE
from primdispatch.desc.attr import MAX_THREADS
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Var
from primdispatch.jit.values import Int, Words

# Words of a job. The kernel's own follow; see `builder`.
POOL, FUNCTION, FIRST, COUNT, THREADS, SCRATCH_FLOATS, REVERSIBLE, _, SCRATCH = range(9)

# Words of the pool. Those that different threads write lie a cache line apart.
BUSY, JOB, BACKWARDS, ACQUIRE, RELEASE, ACQUIRE_TIMED, HELD_LOCK = range(7)
PARALLEL, THREAD_NUMBER, MEMBER = range(7, 10)  # an OpenMP team's functions
UNFINISHED = 16
FIRST_SLOT, SLOT_WORDS = 32, 16

# Words of a slot. RUN packs (threads, next task, end), so that one compare-and-swap claims a task
# and proves that this job has scratch for the claimer.
RUN, ASLEEP, LOCK, OWN_POOL, OWN_INDEX = 0, 8, 9, 10, 11
TASK_BITS = 26

_NAP_MICROSECONDS = 20


def _slot(pool: Words, thread: Int) -> Words:
    return pool + (thread * SLOT_WORDS + FIRST_SLOT)


def _unpack(run: Int) -> tuple[Int, Int, Int]:
    return run >> 2 * TASK_BITS, (run >> TASK_BITS) % (1 << TASK_BITS), run % (1 << TASK_BITS)


def _first_task(count: Int, thread: Int, threads: Int) -> Int:
    return (count * thread + threads - 1) // threads


def _run_task(k: Builder, job: Words, task: Int, thread: Int) -> None:
    scratch = k.data_of(job + SCRATCH) + thread * k.load_int(job + SCRATCH_FLOATS)
    k.call(k.load_pointer(job + FUNCTION), job, k.load_int(job + FIRST) + task, scratch)


def _drain(k: Builder, pool: Words, me: Int, threads: Int) -> None:
    """The job is read only after a claim: it cannot end before that task is counted."""
    done = Var(k.integer(0))
    with k.loop(threads) as distance:
        victim = k.select(me + distance < threads, me + distance, me + distance - threads)
        word, own = _slot(pool, victim) + RUN, distance.equals(0)
        with k.forever():
            run = k.atomic_load(word)
            invited, following, end = _unpack(run)
            k.leave_if((following >= end) | (me >= invited))
            with k.when(
                k.compare_and_swap(word, run, k.select(own, run + (1 << TASK_BITS), run - 1))
            ):
                job = k.load_pointer(pool + JOB).words()
                task = k.select(own, following, end - 1)
                mirrored = _first_task(k.load_int(job + COUNT), victim, invited)
                mirrored += _first_task(k.load_int(job + COUNT), victim + 1, invited) - 1 - task
                _run_task(k, job, k.select(k.load_int(pool + BACKWARDS) > 0, mirrored, task), me)
                done.set(done.get() + 1)
    with k.when(done.get() > 0):
        k.atomic("sub", pool + UNFINISHED, done.get())


def _deal(k: Builder, pool: Words, count: Int, threads: Int, wake: bool) -> None:
    """Posts the job in `args`, and gives each thread its run of tasks."""
    k.store_word(pool + JOB, k.args)
    backwards = k.load_int(k.args + REVERSIBLE) * (1 - k.load_int(pool + BACKWARDS))
    k.store_word(pool + BACKWARDS, backwards)
    k.store_word(pool + UNFINISHED, count)
    with k.loop(threads) as thread:
        slot = _slot(pool, thread)
        start, end = (_first_task(count, n, threads) for n in (thread, thread + 1))
        k.atomic("xchg", slot + RUN, (threads << 2 * TASK_BITS) + (start << TASK_BITS) + end)
        if wake:
            with (
                k.when(k.atomic_load(slot + ASLEEP) > 0),
                k.when(k.atomic("xchg", slot + ASLEEP, 0) > 0),
            ):
                k.call(k.load_pointer(pool + RELEASE), k.load_pointer(slot + LOCK))


@attrs.frozen
class Launch:
    """Runs the job in `args`. While another caller has the pool, it runs all tasks itself."""

    isa: Isa

    def emit(self, k: Builder) -> None:
        job, me = k.args, k.integer(0)
        pool = k.load_pointer(job + POOL).words()
        count, threads = k.load_int(job + COUNT), k.load_int(job + THREADS)
        shared = Var(threads > 1)
        with k.when(shared.get()):
            shared.set(k.compare_and_swap(pool + BUSY, 0, 1))
        for with_workers in k.either(shared.get()):
            if with_workers:
                _deal(k, pool, count, threads, wake=True)
                _drain(k, pool, me, threads)
                self._wait(k, pool)
                k.atomic("xchg", pool + BUSY, 0)
            else:
                with k.loop(count) as task:
                    _run_task(k, job, task, me)

    def _wait(self, k: Builder, pool: Words) -> None:
        spins = Var(k.integer(0))
        with k.forever():
            k.leave_if(k.atomic_load(pool + UNFINISHED).equals(0))
            k.spin_hint()
            spins.set(spins.get() + 1)
            # The worker may have lost its core, perhaps to this very loop.
            with k.when(spins.get() > 4 * self.isa.spins, rare=True):
                nap = (k.integer(_NAP_MICROSECONDS), k.integer(0))
                k.call(k.load_pointer(pool + ACQUIRE_TIMED), k.load_pointer(pool + HELD_LOCK), *nap)


@attrs.frozen
class Worker:
    """The life of the thread whose slot is `args`: work, spin a little, then sleep on its lock."""

    isa: Isa

    def emit(self, k: Builder) -> None:
        slot = k.args
        pool, me = k.load_pointer(slot + OWN_POOL).words(), k.load_int(slot + OWN_INDEX)
        spins = Var(k.integer(0))
        with k.forever():
            threads, following, end = _unpack(k.atomic_load(slot + RUN))
            with k.when(following < end):
                _drain(k, pool, me, threads)
                spins.set(k.integer(0))
            k.spin_hint()
            spins.set(spins.get() + 1)
            with k.when(spins.get() > self.isa.spins):
                spins.set(k.integer(0))
                self._sleep(k, pool, slot)

    def _sleep(self, k: Builder, pool: Words, slot: Words) -> None:
        """Whoever clears ASLEEP for us also releases the lock once, so we must take it once."""
        k.atomic("xchg", slot + ASLEEP, 1)
        _, following, end = _unpack(k.atomic_load(slot + RUN))
        must_wait = Var(following >= end)
        with k.when(following < end):
            must_wait.set(k.atomic("xchg", slot + ASLEEP, 0).equals(0))
        with k.when(must_wait.get()):
            k.call(k.load_pointer(pool + ACQUIRE), k.load_pointer(slot + LOCK), k.integer(1))


@attrs.frozen
class TeamLaunch:
    """Runs the job in `args` on the caller's OpenMP team, whose words are `scratch`."""

    isa: Isa

    def emit(self, k: Builder) -> None:
        pool = k.scratch.words()
        _deal(k, pool, k.load_int(k.args + COUNT), k.load_int(k.args + THREADS), wake=False)
        # Always the whole team: libgomp ends the threads that a smaller one leaves out.
        whole_team = flags = k.integer(0)
        parallel, member = k.load_pointer(pool + PARALLEL), k.load_pointer(pool + MEMBER)
        k.call(parallel, member, pool, whole_team, flags)


@attrs.frozen
class TeamMember:
    """One OpenMP thread's part. The team may have more threads than the job, or fewer."""

    isa: Isa

    def emit(self, k: Builder) -> None:
        pool = k.args
        me = k.call_for_count(k.load_pointer(pool + THREAD_NUMBER))
        threads = k.load_int(k.load_pointer(pool + JOB).words() + THREADS)
        with k.when(me < threads):
            _drain(k, pool, me, threads)


def new_pool() -> Array:
    """A pool's words, zeroed. Pairs of cache lines are fetched together, so it starts on one."""
    raw = np.zeros(2 * FIRST_SLOT + MAX_THREADS * SLOT_WORDS, np.uint64)
    return raw[-address(raw) % (2 * CACHE_LINE) // 8 :]
