"""Sweep files, the order of work, shards and the command's options. No kernel runs here."""

import json
import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collect_fakes import write_sweep
from latpred.collectors import sweeps
from latpred.collectors.benchmarks import BACKENDS, REGISTRY
from latpred.collectors.sweeps import planning
from latpred.core.catalog import resolve_gpu
from latpred.errors import DataError
from latpred.ops.query import make_query

H100 = resolve_gpu("H100")
GEMM = "[[grid]]\nop = 'gemm'\nN = 64\nK = 64\n"
RELUS = [make_query("relu", "H100", None, "torch", numel=size) for size in range(1, 60)]


def expand(tmp_path, text, spec=H100):
    return sweeps.expand(sweeps.load(str(write_sweep(tmp_path, text))), spec)


@pytest.fixture(scope="module")
def default():
    return sweeps.expand(sweeps.load("default"), H100)


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("7", [7]),
        ("[3, 3, 5.0]", [3, 5]),
        ("{from = 8, to = 24, step = 8}", [8, 16, 24]),
        ("[1, {from = 10, to = 99, times = 3}]", [1, 10, 30, 90]),
        ("{around = [1, 128]}", [1, 2, 127, 128, 129]),
        # 16 rows of 8 tiles fit 132 SMs, and 33 rows fill them twice.
        ("{waves = [1, 2], tile = 128, across = 8}", [2048, 2049, 4224, 4225]),
    ],
)
def test_axes(tmp_path, axis, expected):
    assert [query.shape["M"] for query in expand(tmp_path, f"{GEMM}M = {axis}").queries] == expected


def test_cases_vary_together_and_carry_their_model(tmp_path):
    text = """
        defaults = { dtype = "half" }
        cases.pair = [{ N = 1, K = 2, model = "m" }, { N = 3, K = 4 }]
        grid = [{ op = "gemm", cases = "pair", M = [5, 6] }]
    """
    found = {(q.dtype, *q.values[:3], model) for q, model in expand(tmp_path, text).queries.items()}
    rest = [(1, 2, "m"), (3, 4, None)]
    assert found == {("fp16", M, *case) for M in (5, 6) for case in rest}


def test_a_sample_of_a_vast_grid_is_the_same_every_time(tmp_path):
    sizes = "".join(f"{name} = {{from = 1, to = 9000}}\n" for name in "MNK")
    text = f"[[grid]]\nop = 'gemm'\nsample = 40\n{sizes}"
    first = expand(tmp_path, text).queries
    assert len(first) == 40 and first == expand(tmp_path, text).queries


def test_what_a_device_cannot_run_is_counted_with_its_reason(tmp_path):
    text = f"{GEMM}M = [1, 100000000]\ndtype = ['fp16', 'bf16']\nmax_gb = 1"
    queries, skipped = expand(tmp_path, text, resolve_gpu("T4"))
    assert [(query.dtype, query.shape["M"]) for query in queries] == [("fp16", 1)]
    assert skipped == {"T4 has no bf16 units": 2, "over the sweep's max_gb or max_tflop": 1}
    on_cpu = expand(tmp_path, f"{GEMM}M = 1\nbackend = 'triton'", None)
    assert on_cpu.skipped == {"Triton kernels need a GPU": 1}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", r"no \[\[grid\]\]"),
        ("[[grid]\n", "line 1"),
        ("[[grids]]", "Did you mean grid"),
        ("grid = 3", "must be a table"),
        ("version = 3", "Upgrade"),
        ("include = 'sweep.toml'", "Only bundled"),
        ("x = " + "[" * 5000, "Cannot read"),
        ("#" * 2**21, "over 1 MB"),
        ("[[grid]]\nM = 1", "names no op"),
        (GEMM, "Grid 1 .* needs M"),
        (f"{GEMM}m = 1", "Did you mean M"),
        (f"{GEMM}M = 1\nrows = 2", "gemm has no field 'rows'"),
        (f"{GEMM}M = 0", "M=0 must be"),
        (f"{GEMM}M = [1, true]", "M=True must be"),
        (f"{GEMM}M = []", "no values"),
        (f"{GEMM}M = [[1]]", "another list"),
        (f"{GEMM}M = {{from = 1}}", "not one of"),
        (f"{GEMM}M = {{from = 1, to = 9, times = 1}}", "at least 1.01"),
        (f"{GEMM}M = {{from = 1, to = 1000000000000}}", "over 50,000 values"),
        (f"{GEMM}M = {{from = 1, to = 40000}}\nbias = [true, false]", "80,000 combinations"),
        (f"{GEMM}M = 1\nbackend = 'vllm'", "No collector"),
        (f"{GEMM}M = 1\ndtype = 'int3'", "Unknown dtype"),
        (f"{GEMM}M = 1\ndevice = 'tpu'", "'cuda' or 'cpu'"),
        (f"{GEMM}M = 1\nmax_gb = 'big'", "must be a number"),
        (f"{GEMM}cases = 'absent'", "lacks"),
        (f"{GEMM}cases = [{{M = 1, N = 2}}]", "both by the grid and by a case"),
        (f"{GEMM}M = 1\nseed = 1", "only goes with `random`"),
        (f"{GEMM}random = 0", "random=0 must be"),
        (f"{GEMM}random = 60000", "may hold 50,000"),
        (f"{GEMM}random = 5\nsample = 5", "Keep one"),
        (f"{GEMM}random = 5\nseed = -1", "seed=-1 must be"),
        (f"{GEMM}random = 5\nM = [0, 1]", "M=0 must be"),
        (f"{GEMM}random = 5\ndtype = ['bf16', 'int3']", "Unknown dtype"),
        ("[[grid]]\nrandom = 50\nbackward = true", "gemm has no field 'backward'"),
        ("[[grid]]\nrandom = 5\nop = 'moe'", "no random shapes: torch has no fused"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_sweep_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(DataError, match=words):
        expand(tmp_path, text)


def test_the_default_sweep_holds_what_it_promises(default):
    queries = list(default.queries)
    gemms = [query.shape for query in queries if query.op == "gemm"]
    assert {query.op for query in queries} == set(REGISTRY)
    assert {query.backend for query in queries} == set(BACKENDS)
    assert {query.dtype for query in queries} == {"bf16", "fp16", "fp32", "fp8", "tf32"}
    assert any(shape["N"] % 8 for shape in gemms) and any(shape["K"] % 8 for shape in gemms)
    assert {127, 128, 129, 4224, 4225} <= {shape["M"] for shape in gemms}
    assert {"layer_norm", "softmax"} <= {query.op for query in queries if query.dtype == "bf16"}
    assert 7 * 60 < planning.plan(default, H100, 1, {}, planning.SweepOptions()).duration_s < 9 * 60


@pytest.mark.parametrize(("name", "gpu"), [("smoke", "T4"), ("default", "P4"), ("full", "B200")])
def test_bundled_sweeps_suit_other_gpus(name, gpu):
    spec = resolve_gpu(gpu)
    queries = sweeps.expand(sweeps.load(name), spec).queries
    assert {query.op for query in queries} == set(REGISTRY)
    assert all(spec.supports(query.dtype) for query in queries)


def test_an_early_stop_still_covers_the_space(default):
    order = planning.covering_order(default.queries)
    assert Counter(order) == Counter(list(default.queries))
    assert {query.op for query in order[: len(REGISTRY)]} == set(REGISTRY)
    tenth = order[: len(order) // 10]
    assert {(q.dtype, q.backend) for q in tenth} == {(q.dtype, q.backend) for q in order}
    rows = {query.shape["M"] for query in tenth if query.op == "gemm"}
    assert {int(math.log(M, 8)) for M in rows} == {0, 1, 2, 3, 4}


def test_a_budget_puts_a_shape_that_would_eat_it_last(tmp_path):
    text = "[[grid]]\nop = 'gemm'\nN = 2048\nK = 2048\nM = [1, 2, 3, 4, 900000]"
    plan = planning.plan(
        expand(tmp_path, text, None), None, 1, {}, planning.SweepOptions(budget_s=9)
    )
    assert list(plan.queries)[-1].shape["M"] == 900000


@given(st.integers(1, 12), st.sampled_from([0, 1]))
def test_shards_numbered_from_0_or_1_split_the_work_exactly(count, first):
    shards = [planning.parse_shard(f"{first + at}/{count}") for at in range(count)]
    assert all(sum(shard.holds(query) for shard in shards) == 1 for query in RELUS)


@pytest.mark.parametrize(
    ("text", "seconds"), [("5m", 300), ("90", 90), ("1h30m", 5400), ("0.5s", 0.5), ("2 min", 120)]
)
def test_durations(text, seconds):
    assert planning.parse_duration_s(text, "--budget") == seconds


def test_a_dry_run_lists_shapes_and_touches_nothing(cli, home):
    code, out, _ = cli("collect", "--device", "cpu", "--sweep", "smoke", "--dry-run")
    assert code == 0 and "gemm M=1 N=1024 K=1024" in out and "Predicted duration" in out
    assert not home.exists()


def test_a_dry_run_with_a_budget_lists_what_should_fit(cli):
    _, out, _ = cli("collect", "--gpu", "--like", "l4", "--dry-run", "--budget", "1m", "--json")
    [plan] = json.loads(out)["plans"]
    assert (plan["gpu"], plan["predicted_duration_s"]) == ("L4", 60)
    assert 0 < len(plan["shapes"]) < plan["beyond_budget"]


def test_it_lists_the_pairs_that_cannot_be_collected(cli):
    table = json.loads(cli("collect", "--supported", "--json")[1])
    assert table["gemm"]["cannot be collected"] == [
        "fp8_block",
        "nvfp4",
        "int8",
        "int4",
        "mxfp4",
        "mxfp4_w4a4",
    ]
    assert "bf16" in table["moe"]["cannot be collected"]
    assert "all_reduce needs several GPUs" in cli("collect", "--supported")[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "--gpu"),
        ("--gpu --device cpu", "either"),
        ("--device tpu", "either"),
        ("--gpu --sweep smok", "Did you mean smoke"),
        ("--gpu --budget soon", "such as 90s"),
        ("--gpu --budget 0m", "above zero"),
        ("--gpu --timeout -1", "above zero"),
        ("--gpu --shard 3/2", "I/N"),
        ("--gpu --shard 0/0", "I/N"),
        ("--gpu --index first", "device's number"),
        ("--gpu --cache hot", "'cold'"),
        ("--gpu --misses --sweep full", "takes no --sweep"),
        ("--gpu --like H100", "--dry-run"),
        ("--gpu --sweep smoke --seed 1", "needs a sweep with a random grid"),
        ("--gpu --sweep random --seed x", "whole number"),
        ("--gpu --misses --seed 1", "takes no --seed"),
        ("--gpu --processes 2", "only goes with --batch"),
        ("--gpu --batch --processes 0", "from 1 to 32"),
        ("--gpu --ray auto --index 1", "Drop --index"),
    ],
)
def test_bad_options_are_refused_in_a_line(cli, options, words):
    code, _, err = cli("collect", *options.split())
    assert code == 1 and words in err and len(err.splitlines()) == 1


def test_a_case_overrides_a_default(tmp_path):
    text = f"[defaults]\ndtype = 'fp16'\n{GEMM}cases = [{{M = 1}}, {{M = 2, dtype = 'fp32'}}]"
    assert [query.dtype for query in expand(tmp_path, text).queries] == ["fp16", "fp32"]


def test_a_name_after_gpu_is_explained(cli):
    code, _, err = cli("collect", "--gpu", "H100")
    assert code == 1 and "--index" in err and err.count("\n") == 1
