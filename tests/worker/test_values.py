"""Code that asks for the values of tensors."""

import pytest

HUGE = "torch.randn(4096, 16384)"


def net(body):
    return f"""
        class Net(nn.Module):
            def __init__(self, width=16384):
                super().__init__()
                self.fc = nn.Linear(width, width)
                self.router = nn.Linear(width, 8)

            def forward(self, x):{body}
    """


def test_known_values_need_no_assumption(check):
    check(
        net("""
                rates = [rate.item() for rate in torch.linspace(0, 1, 5)]
                keep = torch.arange(len(x)) % 4 == 0
                sizes = torch.tensor([1000, 24]).tolist()
                if torch.ones(4096, 4096, device=x.device).tril().sum() == 4096 * 4097 // 2:
                    x = self.fc(x[keep].split(sizes)[int(rates[4])])  #= macs=24 * 16384**2
                return x.repeat_interleave(torch.full((24,), 2), dim=0)  #= output_bytes=48 * 16384 * 4
        """),
        "Net()",
        HUGE,
    )


def test_a_condition_on_unknown_values_takes_the_ordinary_case(check):
    model = check(
        net("""
                assert x.isfinite().all()  #= assumed: taken to be false
                if x.isnan().any():  #= assumed: taken to be false
                    return x
                if not (x.abs().sum() > 0):  #= assumed: taken to be false
                    return x
                if x.max().item() > 0.9:  #= assumed: taken to be 0.5
                    return x
                return self.fc(x)
        """),
        "Net()",
        HUGE,
    )
    assert model["total"]["macs"] == 4096 * 16384**2


def test_a_condition_is_true_where_false_would_fail(check):
    check(
        net("""
                if x.sum() != 0:  #= assumed: made the code fail
                    y = self.fc(x)  #= macs=4096 * 16384**2
                return y
        """),
        "Net()",
        HUGE,
    )


def test_a_shape_error_is_not_hidden_behind_an_early_exit(check):
    check(
        net("""
                if x.sum() > 0:
                    return x
                return self.fc(x[:, :5])  #= error: expects 16384 features, but got 5
        """),
        "Net()",
        HUGE,
    )


def test_an_unknown_mask_selects_everything_and_says_so(check):
    model = check(
        net("\n                return self.fc(x[x[:, 0] > 0])  #= assumed: everything"), "Net()", HUGE
    )
    assert model["total"]["macs"] == 4096 * 16384**2


def test_a_small_model_whose_sizes_depend_on_data_runs_for_real(check):
    source = net("""
                y = x[x[:, 0] > x[:, 0].median()]  #= assumed: one real run
                while y.norm() > 1e-3:  #= assumed: one real run
                    y = y / 1e3  #= calls=2
                return self.fc(y)  #= macs=50 * 16 * 16
    """)
    assert check(source, "Net(16)", "101x16")["total"] == check(source, "Net(16)", "101x16")["total"]


def test_a_loop_on_unknown_values_ends(check):
    check(
        net("""
                while True:
                    x = x / 2  #= calls=500
                    if x.norm() < 1:  #= assumed: stopped after 500
                        return x
        """),
        "Net()",
        HUGE,
    )


ROUTINGS = {
    "mask": """
                rows = [(choice == e).any(-1) for e in range(8)]
                return [self.fc(x[row]) for row in rows]  #= assumed: evenly spread
    """,
    "one hot": """
                hot = F.one_hot(choice, 8).permute(2, 1, 0)
                rows = [torch.where(hot[e])[1] for e in range(8)]  #= assumed: evenly spread
                return [self.fc(x[row]) for row in rows]
    """,
    "sorted": """
                counts = choice.flatten().bincount(minlength=8).tolist()  #= assumed: evenly spread
                return [self.fc(part) for part in x[choice.flatten().argsort() // 2].split(counts)]
    """,
    "gates": """
                gates = x.new_zeros(len(x), 8).scatter(1, choice, score.softmax(-1))
                return [self.fc(x[gates[:, e] > 0]) for e in range(8)]  #= assumed: evenly spread
    """,
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_routed_token_counts_once_at_full_size(check, routing):
    start = "\n                score, choice = self.router(x).topk(2)"
    model = check(net(start + ROUTINGS[routing]), "Net()", "torch.randn(100_000, 16384)")
    layers = {layer["path"]: layer for layer in model["layers"]}
    assert (layers["fc"]["calls"], layers["fc"]["cost"]["macs"]) == (8, 2 * 100_000 * 16384**2)


def test_packed_sequences_count_their_own_tokens(check):
    check(
        """
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.lstm = nn.LSTM(4096, 8192)

            def forward(self, x, lengths):
                packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
                packed, _ = self.lstm(packed)  #= macs=(9 + 300 + 40) * 4 * 8192 * (4096 + 8192)
                return pad_packed_sequence(packed)[0]
        """,
        "Net()",
        "torch.randn(300, 3, 4096), torch.tensor([9, 300, 40])",
    )


def test_a_known_index_out_of_range_is_an_error(check):
    check(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.places = nn.Embedding(512, 64)

            def forward(self, x):
                return self.places(torch.arange(x.shape[1]))  #= error: index 599 is out of range
        """,
        "Net()",
        "1x600",
    )


def test_printing_a_tensor_costs_and_assumes_nothing(check):
    model = check(net('\n                print(x, f"{x}")\n                return x'), "Net()", HUGE)
    assert model["total"]["flops"] == 0


@pytest.mark.parametrize(
    ("mask", "picks"),
    [
        ("scores >= scores.topk(2).values[:, -1:]", 2),
        ("~(scores < scores.topk(3).values[:, 1:2])", 2),
        ("scores == scores.max(-1, keepdim=True).values", 1),
    ],
)
def test_routing_by_a_threshold_spreads_the_tokens(check, mask, picks):
    check(
        net(f"""
                scores = self.router(x)
                chosen = {mask}
                parts = [x[chosen[:, expert]] for expert in range(8)]  #= assumed: evenly spread
                return [self.fc(part) for part in parts]  #= macs={picks} * 4096 * 16384**2
        """),
        "Net()",
        HUGE,
    )


@pytest.mark.parametrize(("train", "products"), [(False, 1), (True, 2)])
def test_a_hard_gumbel_sample_routes_each_token_once(check, train, products):
    model = check(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(nn.Linear(1024, 65536, bias=False) for _ in range(8))

            def forward(self, x):
                masks = F.gumbel_softmax(x[:, :8], hard=True).bool().unbind(1)
                return [e(x[m]) for e, m in zip(self.experts, masks) if m.any()]  #= assumed: evenly
        """,
        "Net()",
        "4096x1024",
        train=train,
    )
    assert model["total"]["macs"] == products * 4096 * 1024 * 65536


def test_a_float_that_is_rounded_to_a_size_is_not_zero(check):
    source = """
        class Net(nn.Module):
            def forward(self, x):
                rows = int(x.abs().max().ceil().item())  #= assumed: 1.0
                return x[:rows] @ x.T  #= macs=16384 * 4096
    """
    check(source, "Net()", "torch.randn(4096, 16384) * 2")
