"""What counts as a step, and how loops are ended and added up."""

import textwrap

import pytest
import torch

WIDTH, BATCH = 1024, 64
PRODUCT = BATCH * WIDTH * WIDTH
WEIGHTS = 4 * WIDTH * WIDTH
START = f"""
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Linear({WIDTH}, {WIDTH}, bias=False).to(device)
def batch(size={BATCH}): return torch.randn(size, {WIDTH}, device=device)
"""
SGD = START + "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)\n"
STEP = "optimizer.zero_grad(); model(batch()).sum().backward(); optimizer.step()"


def script(start, rest):
    return start + textwrap.dedent(rest).replace("STEP", STEP)


@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(10**9): STEP",
        "while True: STEP",
        "for epoch in range(99):\n    for step, _ in enumerate(zip(range(10**6), range(10**7))): STEP",
        "def forever():\n    while True: yield batch()\nfor x in forever(): STEP",
        "def step(): STEP\nif __name__ == '__main__':\n    [step() for _ in range(10**6)]",
    ],
)
def test_a_loop_ends_by_itself(dry, loop):
    run = dry(script(SGD, loop))
    assert run["train"]["cost"]["macs"] == 2 * PRODUCT
    assert run["memory"]["weights_bytes"] == run["memory"]["optimizer_bytes"] == WEIGHTS
    assert run["train"]["samples_per_s"] == BATCH / run["train"]["cost"]["forecast_s"]


@pytest.mark.parametrize(
    "loop",
    [
        "while True:\n    for micro in range(24): model(batch()).sum().backward()\n    optimizer.step()",
        "for n in range(1, 9999):\n  model(batch()).sum().backward()\n  if n % 24 == 0: optimizer.step()",
    ],
)
def test_a_step_has_all_its_micro_batches(dry, loop):
    train = dry(script(SGD, loop))["train"]
    assert train["cost"]["macs"] == 24 * 2 * PRODUCT
    assert train["layers"][0]["calls"] == 24


MICRO = "ran += 1; model(batch()).sum().backward()"
CLOSE = "optimizer.step(); optimizer.zero_grad()"


@pytest.mark.parametrize(
    "loop",
    [
        f"for i in range(10**6):\n  {MICRO}\n  if (i + 1) % n == 0 or i == 10**6 - 1: {CLOSE}",
        f"for i in range(10**6):\n  {MICRO}\n  if not i % n: {CLOSE}",
        f"for i in range(10**6):\n  if i % n == 0: optimizer.zero_grad()\n  {MICRO}\n"
        "  if i % n == n - 1: optimizer.step()",
        f"k = 0\nwhile True:\n  k += 1; {MICRO}\n  if k % n == 0: {CLOSE}; k = 0",
        f"accum = n\nfor i in range(1, 10**6):\n  waits = i % accum != 0\n  {MICRO}\n"
        f"  if waits: continue\n  {CLOSE}",
    ],
)
def test_four_micro_batches_stand_for_all_that_a_counter_adds_up(dry, loop):
    source = script(SGD, f"ran, n = 0, PERIOD\n{loop}\nprint(ran)")
    few, many = (dry(source.replace("PERIOD", period)) for period in ("4", "5000"))
    assert many["train"]["cost"]["macs"] == 5000 * 2 * PRODUCT
    assert many["memory"]["peak_bytes"] == few["memory"]["peak_bytes"]
    assert many["output"] == few["output"]
    adding = many["train"]["cost"]["flops"] - few["train"]["cost"]["flops"] - 4996 * 4 * PRODUCT
    assert adding // 4996 // WIDTH**2 == 1  # each further one is added to the gradient


def test_a_function_for_numba_is_left_as_it_is(dry):
    compiled = """
    def njit(function): print(*function.__code__.co_names)
    @njit
    def due(count, accum):
        for i in range(count):
            if i % accum == 0: abs(i)
    STEP
    """
    assert dry(script(SGD, compiled))["output"] == "range abs\n"


def test_an_epoch_that_is_shorter_than_the_period_ends_its_step(dry):
    loop = f"""
    ran = 0
    for epoch in range(99):
        for i in range(30):
            {MICRO}
            if (i + 1) % 64 == 0 or i == 29: {CLOSE}
    """
    assert dry(script(SGD, loop))["train"]["cost"]["macs"] == 30 * 2 * PRODUCT


def test_without_an_optimizer_a_backward_is_a_step(dry):
    by_hand = """
    for _ in range(10**6):
        model(batch()).sum().backward()
        with torch.no_grad(): model.weight -= model.weight.grad
    """
    assert dry(script(START, by_hand))["train"]["cost"]["macs"] == 2 * PRODUCT


def test_a_critic_that_steps_more_often_gives_two_forms_of_step(dry):
    two = """
    painter = nn.Linear(1024, 1024, bias=False).to(device)
    paint = torch.optim.Adam(painter.parameters())
    for step in range(10**6):
        for _ in range(3): STEP
        model(painter(batch())).sum().backward(); paint.step()
    """
    run = dry(script(SGD, two))
    assert [stage["cost"]["macs"] for stage in run["stages"]] == [(2 + 5) * PRODUCT, 2 * PRODUCT]
    assert [layer["path"] for layer in run["train"]["layers"]] == ["", "painter", "model"]
    assert run["memory"]["optimizer_bytes"] == 3 * WEIGHTS


def test_a_second_training_with_larger_batches_is_seen(dry):
    run = dry(
        script(
            SGD, f"for _ in range(999): STEP\nfor _ in range(999): {STEP.replace('batch()', 'batch(640)')}"
        )
    )
    assert [stage["cost"]["macs"] for stage in run["stages"]] == [20 * PRODUCT, 2 * PRODUCT]


def test_an_evaluation_that_comes_every_so_often_is_reached_and_counted_in_full(dry):
    periodic = """
    for step in range(1, 10**6):
        if step % 5000 == 0:
            with torch.no_grad():
                for _ in range(10**5): model(batch(2**16))
        STEP
    """
    run = dry(script(SGD, periodic))
    assert (run["train"]["cost"]["macs"], run["forward"]["repeats"]) == (2 * PRODUCT, 10**5)
    assert run["memory"]["peak_bytes"] == 3 * WEIGHTS + 2 * 2**16 * WIDTH * 4


def test_a_teacher_is_part_of_the_step_and_a_first_evaluation_is_not(dry):
    taught = """
    teacher = nn.Linear(1024, 1024, bias=False).to(device)
    for step in range(10**6):
        with torch.no_grad(): teacher(batch())
        STEP
        if step % 100 == 0:
            with torch.no_grad(): model(batch(8))
    """
    run = dry(script(SGD, taught))
    assert [(s["kind"], s["cost"]["macs"]) for s in run["stages"]] == [
        ("train", 3 * PRODUCT),
        ("forward", PRODUCT // 8),
    ]


@pytest.mark.parametrize(
    "keep", ["kept.append(model(batch()))", "kept = [torch.cat([*kept, model(batch())])]"]
)
def test_what_an_evaluation_keeps_on_the_gpu_counts_for_all_its_batches(dry, keep):
    run = dry(script(START, f"kept = []\nwith torch.no_grad():\n    for _ in range(1000): {keep}"))
    copies = 2 if "cat" in keep else 1
    assert run["memory"]["peak_bytes"] == pytest.approx(
        WEIGHTS + copies * 1000 * BATCH * WIDTH * 4, rel=0.003
    )


@pytest.mark.parametrize("keep", ["states.append(model(batch()))", "states += [model(batch())]"])
def test_a_loop_whose_results_are_trained_on_gives_them_all(dry, keep):
    rollout = f"""
    for _ in range(999):
        states = []
        with torch.no_grad():
            for _ in range(20): {keep}
        optimizer.zero_grad(); model(torch.cat(states)).sum().backward(); optimizer.step()
    """
    assert dry(script(SGD, rollout))["train"]["cost"]["macs"] == (20 + 2 * 20) * PRODUCT


def test_a_cell_that_the_script_unrolls_is_not_cut_short(dry):
    unrolled = """
    for _ in range(999):
        state = batch()
        for _ in range(20): state = model(state)
        state.sum().backward(); optimizer.step()
    """
    assert dry(script(SGD, unrolled))["train"]["cost"]["macs"] == (3 * 20 - 1) * PRODUCT


def test_a_model_that_is_deleted_frees_its_memory(dry):
    twice = """
    with torch.no_grad():
        model(batch()); del model
        model = nn.Linear(1024, 1024, bias=False).to(device); model(batch())
    """
    assert dry(script(START, twice))["memory"]["peak_bytes"] == WEIGHTS + 2 * BATCH * WIDTH * 4


@pytest.mark.parametrize(
    ("loop", "doubt"),
    [
        ("kept = []\nfor _ in range(999): STEP; kept.append(batch())", "Each step leaves 256 KiB more"),
        (f"for n in range(1, 999): {STEP.replace('batch()', 'batch(n)')}", "The batches differ in size"),
        ("for _ in range(999): STEP\nraise KeyError('late')", "KeyError: 'late'"),
        ("STEP", "Only one step ran"),
    ],
)
def test_fits_is_withheld_where_more_may_follow(dry, loop, doubt):
    run = dry(script(SGD, loop))
    assert run["verdict"] == "fits so far"
    assert any(doubt in each["message"] and each["may_need_more"] for each in run["assumptions"])


def test_it_names_the_line_that_runs_out_of_memory_and_what_is_held_there(dry):
    too_large = """
    first = batch(2**21)
    second = batch(2**21)
    for _ in range(999):
        optimizer.zero_grad(); model(second).sum().backward(); optimizer.step()
    """
    run = dry(script(SGD, too_large), target="t4")
    out = run["memory"]["runs_out_at"]
    assert (run["verdict"], out["line"], out["inputs_bytes"]) == ("does not fit", 7, 2 * 2**21 * WIDTH * 4)
    assert run["memory"]["peak_at"]["line"] == 13


@pytest.mark.parametrize(
    ("optimizer", "state_bytes"),
    [
        ("torch.optim.AdamW(model.parameters(), fused=True)", 2 * WEIGHTS),
        ("torch.optim.SGD(model.parameters(), lr=0.1, fused=True)", 0),
        ("torch.optim.Adagrad(model.parameters())", WEIGHTS),
        ("bnb.optim.AdamW8bit(model.parameters())", 2 * (WEIGHTS // 4 + WEIGHTS // 256)),
        ("bnb.optim.PagedAdamW(model.parameters())", 0),
    ],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_any_optimizer_is_counted_by_running_it(dry, optimizer, state_bytes, scaled):
    loop = f"""
    {"import bitsandbytes as bnb" * ("bnb" in optimizer)}
    optimizer, scaler = {optimizer}, torch.amp.GradScaler(enabled={scaled})
    for _ in range(999):
        with torch.autocast("cuda", enabled={scaled}): loss = model(batch()).sum()
        scaler.scale(loss).backward(); scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    """
    run = dry(script(START, loop))
    assert run["train"]["cost"]["macs"] == 2 * PRODUCT
    assert run["memory"]["optimizer_bytes"] == pytest.approx(state_bytes, abs=4096)
    assert run["memory"]["paged_bytes"] == 2 * WEIGHTS * ("Paged" in optimizer)


def test_the_scripts_own_logging_gets_the_simulated_figures(dry):
    logging = """
    for _ in range(999): STEP
    print(torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
    torch.cuda.reset_peak_memory_stats()
    print(torch.cuda.max_memory_allocated())
    """
    run = dry(script(SGD, logging))
    assert run["output"].split() == [str(n) for n in (run["memory"]["peak_bytes"], 3 * WEIGHTS, 3 * WEIGHTS)]


def test_what_would_ask_the_driver_is_answered(dry):
    asking = """
    torch.cuda.memory._record_memory_history(); torch.cuda.profiler.start()
    model = torch.cuda.make_graphed_callables(model, (batch(),))
    for _ in range(999): STEP
    print(torch.cuda.memory_summary(), torch.cuda.utilization(), torch.cuda.initial_seed())
    """
    run = dry(script(SGD, asking))
    assert run["train"]["cost"]["macs"] == 2 * PRODUCT and "these layers run as eager code" in run["notes"]
    assert f"| Allocated memory      | {3 * WEIGHTS >> 10:6} KiB |" in run["output"]


@pytest.mark.parametrize("after", ["", "; optimizer.step()"])
def test_the_replays_of_a_cuda_graph_do_its_work_without_its_launches(dry, after):
    inside = "" if after else "; optimizer.step()"
    graphed = f"""
    graph, x = torch.cuda.CUDAGraph(), batch()
    with torch.cuda.graph(graph): model(x).sum().backward(){inside}
    for _ in range(10**6): graph.replay(){after}
    """
    eager = dry(
        script(
            SGD, "x = batch()\nwhile 1: optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()"
        )
    )
    run = dry(script(SGD, graphed))
    assert run["train"]["cost"]["macs"] == eager["train"]["cost"]["macs"] == 2 * PRODUCT
    assert len(run["stages"]) == 1
    assert run["memory"]["peak_bytes"] >= eager["memory"]["peak_bytes"]
    assert run["train"]["cost"]["forecast_s"] < eager["train"]["cost"]["forecast_s"]


@pytest.mark.parametrize(
    ("warm_up", "trains"), [(500, True), pytest.param(10**5, False, marks=pytest.mark.slow)]
)
def test_training_that_starts_after_a_warm_up_is_reached_or_said_to_be_missing(dry, warm_up, trains):
    late = f"""
    x = batch(1)
    for step in range(10**6):
        with torch.no_grad(): model(x); [x + x for _ in range(99)]
        if step > {warm_up}: STEP
    """
    run = dry(script(SGD, late))
    assert ("train" in run) == (run["verdict"] == "fits") == trains
    assert ("later turns may train" in run["notes"]) != trains


def test_an_evaluation_alone_is_not_taken_for_a_warm_up(dry):
    evaluation = """
    for x in torch.utils.data.DataLoader(torch.randn(10**4, 1024), 2):
        with torch.no_grad(): model(x.cuda())
    """
    run = dry(script(SGD, evaluation))
    assert (run["forward"]["repeats"], run["verdict"], run["notes"]) == (5000, "fits", "")


@pytest.mark.parametrize(
    ("outer", "sizes", "verdict"),
    [
        ("for size in (64, 128, 640):", [640, 128, 64], "fits"),
        ("for size in [64 * n for n in range(1, 9)]:", [256, 192, 128, 64], "fits so far"),
        ("for n in range(1, 3):\n size = 64 * n; optimizer = new()", [128, 64], "fits"),
        ("for fold in range(99):\n size = 64; optimizer = new()", [64], "fits"),
    ],
)
def test_a_loop_that_trains_anew_goes_on_while_its_trainings_differ(dry, outer, sizes, verdict):
    step = STEP.replace("batch()", "batch(size)")
    start = SGD + "def new(): return torch.optim.Adam(model.parameters())\n"
    run = dry(script(start, f"{outer}\n for epoch in range(99):\n  for _ in range(999): {step}"))
    assert [stage["cost"]["macs"] for stage in run["stages"]] == [2 * n * WIDTH * WIDTH for n in sizes]
    assert run["verdict"] == verdict


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")
def test_a_sharded_model_can_be_initialised_after_it_is_built_on_meta(dry):
    sharded = f"""
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("nccl")
    with torch.device("meta"): model = nn.Linear({WIDTH}, {WIDTH}, bias=False)
    fully_shard(model).to_empty(device="cuda").reset_parameters()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(999): STEP
    """
    run = dry(script(START, sharded), gpus=4)
    assert (run["train"]["cost"]["macs"], run["memory"]["optimizer_bytes"]) == (2 * PRODUCT, WEIGHTS // 4)


def test_a_list_of_images_is_a_batch(dry):
    detector = """
    class Detector(nn.Conv2d):
        def forward(self, images): return super().forward(torch.stack(images))
    model = Detector(3, 8, 1).cuda()
    for _ in range(999): model([torch.rand(3, 9, 9).cuda() for _ in range(5)]).sum().backward()
    """
    train = dry(detector)["train"]
    assert train["samples_per_s"] == 5 / train["cost"]["forecast_s"]


def test_a_loader_gives_real_samples_and_its_copy_is_shown_apart(dry):
    loading = """
    import numpy
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 2_000_000
        def __getitem__(self, at):
            return torch.from_numpy(numpy.ones((32, 1024), "float32"))[: 4 * int(torch.ones(4).sum())]
    options = dict(shuffle=True, num_workers=8, pin_memory=True, persistent_workers=True)
    for x in torch.utils.data.DataLoader(Data(), 64, **options):
        optimizer.zero_grad(); model(x.cuda()).sum().backward(); optimizer.step()
    """
    run = dry(script(SGD, loading))
    assert run["train"]["cost"]["macs"] == 2 * 16 * PRODUCT
    assert run["train"]["copying_s"] == pytest.approx(BATCH * 16 * WIDTH * 4 / 25e9, rel=0.05)
    assert run["loading"]["workers"] == 8


def test_the_peak_on_the_cpu_is_that_of_a_real_run(dry):
    convolutional = """
    model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.LayerNorm(2048), nn.Linear(2048, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10**6):
        loss = F.cross_entropy(model(torch.randn(1024, 512)), torch.randint(10, (1024,)))
        loss.backward(); optimizer.step(); optimizer.zero_grad()
        torch.save(model.state_dict(), "last.pt")
    """
    run = dry(convolutional, target="cpu", measure=True)
    assert run["memory"]["peak_bytes"] == pytest.approx(run["measurement"]["peak_bytes"], rel=0.03)
    assert run["train"]["cost"]["measured_s"] > 0


@pytest.mark.parametrize("update", ["weights.data -= weights.grad", "optimizer.step()"])
def test_weights_that_belong_to_no_layer_count(dry, update):
    loose = f"""
    weights = torch.randn(512, 1024, device="cuda", requires_grad=True)
    optimizer = {"torch.optim.SGD([weights], 0.1)" if "step" in update else None}
    for _ in range(10**6):
        (torch.randn(64, 512, device="cuda") @ weights).sum().backward(); {update}
    """
    run = dry(loose)
    assert (run["train"]["cost"]["params"], run["memory"]["weights_bytes"]) == (512 * 1024, 4 * 512 * 1024)


@pytest.mark.parametrize(
    ("mixing", "counts"), [("x", [4096, 0]), ("F.scaled_dot_product_attention(x, x, x)", [1, 4096])]
)
def test_a_row_of_ids_is_packed_text_only_under_attention(dry, mixing, counts):
    source = f"""
    import torch.nn.functional as F
    class Net(nn.Embedding):
        def forward(self, ids):
            x = super().forward(ids)[None, None]
            return {mixing}
    model = Net(99, 64).cuda()
    while True: model(torch.randint(99, (4096,)).cuda()).sum().backward()
    """
    step = dry(source)["train"]
    assert [
        round((step[f"{what}_per_s"] or 0) * step["cost"]["forecast_s"]) for what in ("samples", "tokens")
    ] == counts


def test_what_compiling_would_save_is_what_the_compiled_script_takes(dry):
    source = """
    layers = nn.Linear(256, 1024), nn.GELU(), nn.Dropout(), nn.Tanh(), nn.Linear(1024, 8)
    model = {}(nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(100):
        model(torch.randn(65536, 256, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    before, after = dry(source.format(""), remedies=True)["remedies"]
    compiled = dry(source.format("torch.compile"), remedies=True)
    assert after["forecast_s"] == pytest.approx(compiled["train"]["cost"]["forecast_s"], rel=0.02)
    assert after["forecast_s"] < before["forecast_s"]
    assert "compiled already" in compiled["remedies"][1]["error"]
