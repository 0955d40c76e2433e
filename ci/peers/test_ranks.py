"""Several ranks, under MPICH and under Open MPI, follow one process. Nothing leaves this machine."""

import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tiny
from programs import BINARY, flags, lanefuse

TOLERANCE = 0.001
LAUNCHERS = {
    "mpich": "-launcher fork -hosts 127.0.0.1 -iface lo",
    "openmpi": "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,sm",
}
ENVIRONMENT = {
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
    # There may be fewer cores than ranks.
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
# Of the seven rows, an epoch's last step gets one, which leaves all ranks but one empty.
ROWS, BATCH = tiny.RAGGED[:7], 6
PAIRS = [{"prompt": prompt, "chosen": f" {reply}", "rejected": " No."} for prompt, reply in tiny.FACTS.items()] * 2
COMMON = {"dtype": "f32", "threads": 1, "max_steps": 4, "logging_steps": 1, "learning_rate": 1e-3, "weight_decay": 0.1}
METHODS = {
    "full": {},
    "lora": {"lora_r": 4, "lora_dropout": 0.1, "modules_to_save": "embed_tokens,lm_head"},
    "adamw_8bit": {"optim": "adamw_8bit"},
    "adafactor": {"optim": "adafactor"},
    "fused": {"optim": "adafactor", "fused_backward": True},
    "dpo": {"objective": "dpo"},
    "dpo_lora": {"objective": "dpo", "lora_r": 4},
}
METHODS |= {
    f"sharded_{name}": METHODS[name] | {"shard": True} for name in ["full", "lora", "adamw_8bit", "adafactor", "dpo"]
}


class Runs:
    """Trains one model on the same rows, with the same global batch on any number of ranks."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.rows, self.pairs = tiny.write_rows(folder / "rows.jsonl", ROWS), folder / "pairs.jsonl"
        self.pairs.write_text("\n".join(map(json.dumps, PAIRS[:7])))

    def options(self, output, ranks=1, **options):
        data = self.pairs if options.get("objective") == "dpo" else self.rows
        files = {"model": self.model, "data": data, "eval_data": data, "output_dir": output}
        return {"device": "cpu", **files, **COMMON, "per_device_train_batch_size": BATCH // ranks, **options}

    def command(self, output, ranks=1, **options):
        return [str(BINARY), "train", "--json", *flags(self.options(output, ranks, **options))]

    @functools.cache  # noqa: B019
    def alone(self, **options):
        return lanefuse("train", **self.options(self.folder / str(len(list(self.folder.iterdir()))), **options))

    def together(self, mpi, ranks, output, **options):
        status, printed, log = finish(start(mpi, "-n", str(ranks), *self.command(output, ranks, **options)))
        assert status == 0, log
        assert log.count(f"{ranks} ranks; the collectives are those of MPI") == log.count("plan: ") == 1, log
        return json.loads(printed)


@pytest.fixture(scope="session")
def runs(tiny_model, tmp_path_factory):
    return Runs(tiny_model("qwen3", "f32"), tmp_path_factory.mktemp("alone"))


def start(mpi, *words):
    folder = Path(sys.prefix) / "mpi" / mpi / "bin"
    if not folder.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("ci/setup-peers needs micromamba for MPI")
    line = [str(folder / "mpiexec"), *LAUNCHERS[mpi].split(), *words]
    environment = os.environ | ENVIRONMENT | {"PATH": f"{folder}:{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(line, env=environment, text=True, **pipes)


def finish(process, timeout=300):
    try:
        printed, log = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    return process.returncode, printed, log


def deviation(ours, theirs):
    """The largest relative difference in a loss or a norm, from the first step that `ours` has logged."""
    assert [entry["step"] for entry in ours["log_history"]] == [entry["step"] for entry in theirs["log_history"]]
    entries = zip(ours["log_history"], theirs["log_history"], strict=True)
    return max(
        abs(a[name] / b[name] - 1) for a, b in entries for name in ["loss", "grad_norm", "eval_loss"] if name in b
    )


def tensors(folder):
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in {".safetensors", ".bin"}}
    assert files
    return files


def cases():
    """Every method with both libraries and both numbers of ranks. Each has one of those that is not `long`."""
    setups = [("mpich", 2), ("openmpi", 3), ("mpich", 3), ("openmpi", 2)]
    for index, method in enumerate(METHODS):
        for place, setup in enumerate(setups):
            yield pytest.param(method, *setup, marks=[] if place == index % len(setups) else pytest.mark.long)


@pytest.mark.parametrize(("method", "mpi", "ranks"), list(cases()))
def test_ranks_follow_one_process(runs, tmp_path, record_property, method, mpi, ranks):
    together = runs.together(mpi, ranks, tmp_path, **METHODS[method])
    record_property("deviation", worst := deviation(together, runs.alone(**METHODS[method])))
    assert worst < TOLERANCE
    assert together["world_size"] == ranks


@pytest.mark.parametrize(("mpi", "method"), [("mpich", "lora"), ("openmpi", "full"), ("mpich", "sharded_full")])
def test_simulated_gpus_follow_one_process(runs, tmp_path, record_property, mpi, method):
    options = METHODS[method] | {"max_steps": 2, "max_length": 24}
    together = runs.together(mpi, 2, tmp_path, device="sim:gfx1151,sim:gfx1201", **options)
    record_property("deviation", worst := deviation(together, runs.alone(**options)))
    assert worst < TOLERANCE


@pytest.mark.parametrize("mpi", LAUNCHERS)
def test_the_same_ranks_give_the_same_bits_in_bf16(runs, tmp_path, mpi):
    first, _ = (runs.together(mpi, 3, tmp_path / name, dtype="bf16") for name in "ab")
    assert tensors(tmp_path / "a/checkpoint-4") == tensors(tmp_path / "b/checkpoint-4")
    assert deviation(first, runs.alone(dtype="bf16")) < 0.02


@pytest.mark.parametrize("method", ["full", "sharded_adafactor", pytest.param("sharded_dpo", marks=pytest.mark.long)])
def test_a_run_resumes_on_any_number_of_ranks(runs, tmp_path, method):
    options = METHODS[method] | {"save_steps": 1, "resume_from_checkpoint": True, "load_best_model_at_end": True}
    runs.together("mpich", 2, tmp_path, **options)
    for ranks, step in [(3, 1), (1, 2)]:
        for later in range(step + 1, 5):
            shutil.rmtree(tmp_path / f"checkpoint-{later}")
        if ranks > 1:
            resumed = runs.together("openmpi", ranks, tmp_path, **options)
        else:
            resumed = lanefuse("train", **runs.options(tmp_path, **options))
        assert deviation(resumed, runs.alone(**METHODS[method])) < TOLERANCE
    with pytest.raises(RuntimeError, match="a step had 6 rows and now has 3"):
        lanefuse(
            "train", **runs.options(tmp_path, 2, **options | {"resume_from_checkpoint": tmp_path / "checkpoint-1"})
        )


@pytest.mark.parametrize(
    ("other", "message"),
    [({"seed": 7}, "--seed is 42 on rank 0 and 7 on rank 1"), ({"max_length": 24}, "the digest of the rows is")],
)
def test_ranks_that_differ_are_refused(runs, tmp_path, other, message):
    output = tmp_path / "out"
    commands = ["-n", "1", *runs.command(output, 2), ":", "-n", "1", *runs.command(output, 2, **other)]
    status, _, log = finish(start("mpich", *commands))
    assert status != 0
    assert message in log
    assert not output.exists()


@pytest.mark.parametrize("shard", [{}, {"shard": True}], ids=["whole", "sharded"])
def test_ranks_may_differ_in_their_number_of_passes(runs, tmp_path, shard):
    def plan(**options):
        return lanefuse("train", **runs.options(tmp_path, 2, device="cpu,cpu", dry_run=True, **shard, **options))[
            "memory"
        ]

    least = plan(memory="1KiB")
    assert least["pass_tokens"] < plan()["pass_tokens"]
    together = runs.together("mpich", 2, tmp_path, memory=f"{least['total_bytes'] // 1024 + 1}KiB", **shard)
    assert deviation(together, runs.alone()) < TOLERANCE


def test_four_shards_of_an_8b_plan_four_bytes_a_weight(runs, tmp_path, record_property):
    model = shutil.copytree(runs.model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config |= {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}
    (model / "config.json").write_text(json.dumps(config | {"layer_types": ["full_attention"] * 36}))
    options = {"model": model, "device": "cpu,cpu,cpu,cpu", "dtype": "bf16", "shard": True, "dry_run": True}
    plan = lanefuse("train", **runs.options(tmp_path, **options))["memory"]
    record_property("bytes_a_weight", bytes_a_weight := plan["lasting_bytes"] / (plan["weights_bytes"] / 2))
    assert plan["weights_bytes"] > 16e9
    assert 3.5 < bytes_a_weight <= 4


def latest_step(output):
    return max((int(path.name.split("-")[1]) for path in output.glob("checkpoint-*")), default=0)


ENDLESS = {"max_steps": 10**6, "lr_scheduler_type": "constant", "save_steps": 1, "save_total_limit": 2}


def start_endless(runs, mpi, folder, **options):
    """Returns once the run has written another checkpoint, with its launcher and the process id of each rank."""
    output, step = folder / "out", latest_step(folder / "out")
    noting = ["sh", "-c", 'echo $$ >"$0/rank-$PMI_RANK$OMPI_COMM_WORLD_RANK"; exec "$@"', str(folder)]
    command = runs.command(output, 2, **ENDLESS, resume_from_checkpoint=True, **options)
    process = start(mpi, "-n", "2", *noting, *command)
    while latest_step(output) <= step:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    return process, [int((folder / f"rank-{rank}").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("mpi", "kills", "method"),
    [
        ("mpich", 2, "full"),
        pytest.param("mpich", 20, "sharded_full", marks=pytest.mark.long),
        pytest.param("openmpi", 20, "full", marks=pytest.mark.long),
    ],
)
def test_a_run_whose_ranks_are_killed_resumes_to_the_same_bits(runs, tmp_path, mpi, kills, method):
    chance = random.Random(kills)
    for kill in range(kills):
        process, ranks = start_endless(runs, mpi, tmp_path, **METHODS[method])
        time.sleep(chance.uniform(0, 0.1))
        os.kill(ranks[kill % 2], signal.SIGKILL)
        status, printed, log = finish(process, timeout=30)
        assert status != 0
        assert any(cause in printed + log for cause in ["signal 9", "another rank has died"]), printed + log
    steps = latest_step(tmp_path / "out") + 1
    options = ENDLESS | METHODS[method] | {"max_steps": steps, "resume_from_checkpoint": True, "save_steps": steps}
    for name in ["out", "unbroken"]:
        runs.together(mpi, 2, tmp_path / name, **options)
    assert tensors(tmp_path / f"out/checkpoint-{steps}") == tensors(tmp_path / f"unbroken/checkpoint-{steps}")


def test_a_rank_that_hangs_ends_the_run(runs, tmp_path):
    process, ranks = start_endless(runs, "mpich", tmp_path, ddp_timeout=5)
    os.kill(ranks[1], signal.SIGSTOP)
    status, _, log = finish(process, timeout=30)
    assert status != 0
    assert "rank 0: error: another rank has died or hangs: there has been no answer for 5 s (--ddp-timeout)" in log


def test_interrupting_any_rank_saves_a_checkpoint(runs, tmp_path):
    process, ranks = start_endless(runs, "mpich", tmp_path)
    os.kill(ranks[1], signal.SIGTERM)
    _, _, log = finish(process, timeout=30)
    assert f"interrupted: saved {tmp_path}/out/checkpoint-{latest_step(tmp_path / 'out')};" in log


def test_without_rccl_and_a_launcher_the_mpirun_line_is_printed(runs, tmp_path):
    command = runs.command(tmp_path / "a b", 2, device="cpu,cpu")
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "RCCL does not run on cpu, and no MPI launcher has started this process" in done.stderr
    assert f"mpirun -n 2 {BINARY} train" in done.stderr
    assert f"'--output-dir={tmp_path}/a b'" in done.stderr
    assert "rank 1:" not in done.stderr


def test_a_rank_that_fails_before_it_connects_ends_the_run(runs, tmp_path):
    status, _, log = finish(start("mpich", "-n", "2", *runs.command(tmp_path, 2, device="cpu,hip:7")), timeout=60)
    assert status != 0
    assert "rank 1: error:" in log
