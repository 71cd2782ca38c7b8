"""A standby of a job on a GPU, which the double of the CUDA runtime plays."""

from support.cuda_runtime.launch import environment
from support.supervised_job import PYTHON, SupervisedJob

SCRIPT = """
import os, time, torch, triton.runtime.cache, torch._inductor.codecache, torch.distributed.fsdp
import stoker
from support.cuda_runtime import kernels
print("digested", triton.runtime.cache.triton_key.cache_info().currsize)
kernels.install()
model = torch.nn.Linear(8, 8).cuda()
optim = torch.optim.SGD(model.parameters(), lr=1)
# The double can run no kernel of Inductor's, so the job only says that it has compiled some.
torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] += 1
with stoker.Checkpointer("run") as checkpoints:
    if checkpoints.restore({"model": model}) is None:
        model(torch.ones(8, device="cuda")).sum().backward()
        optim.step()
        checkpoints.save(0, {"model": model}).wait()
    print("weights", model.weight.sum().item())
    print("pid", os.getpid(), flush=True)
    while os.environ["STOKER_ATTEMPT"] == "1":
        stoker.heartbeat()
        time.sleep(0.05)
"""


def test_a_standby_makes_no_cuda_call_until_it_is_promoted(shared_stack, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    log = tmp_path / "calls"
    env = environment() | {"CUDA_RUNTIME_DOUBLE_LOG": str(log)}

    def callers():
        return {line.split()[0] for line in log.read_text().splitlines()}

    command = [*PYTHON, "train.py"]
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path, env=env) as job:
        (live,) = job.await_lines("pid")
        (standby,) = job.await_standbys()
        assert callers() == {live}
        job.kill_rank(live)
        assert job.finish()["attempts"][1]["standby"]
        assert callers() == {live, str(standby)}
        assert job.lines("digested") == ["0", "1"]
        first, second = job.lines("weights")
    assert first == second
