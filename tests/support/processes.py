"""Running a function on two gloo ranks."""

import datetime

import torch
import torch.distributed as dist


def on_two_ranks(work, folder):
    """Both ranks' results of `work(rank)`. The ranks are forked, so `work` may be a closure."""

    def rank_main(rank):
        torch.set_num_threads(1)
        timeout = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world_size=2, rank=rank)
        torch.save(work(rank), folder / f"{rank}.pt")
        dist.destroy_process_group()

    (folder / "rendezvous").unlink(missing_ok=True)  # An earlier run may have left its addresses there.
    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]
