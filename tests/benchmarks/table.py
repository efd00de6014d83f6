import statistics
import time


def row(name, value, unit, *, most=None, least=None, detail=""):
    met = value <= most if least is None else value >= least
    target = f"at most {most}{unit}" if least is None else f"at least {least}{unit}"
    result = f"{value:,.{2 if value < 100 else 0}f}{unit}" + (f" ({detail})" if detail else "")
    return f"| {name} | {result} | {target} | {'met' if met else 'MISSED'} |"


def medians(*jobs, rounds, clock=time.perf_counter):
    """Time the jobs in turn, so that a busy moment hits all of them, after one round to warm up."""
    times = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, taken in zip(jobs, times, strict=True):
            started = clock()
            job()
            taken.append(clock() - started)
    return [statistics.median(taken[1:]) for taken in times]


def against(ours, baseline):
    return f"{ours * 1000:,.1f} ms against {baseline * 1000:,.1f} ms"
